-- Tables over a gpufetto trace, the same for both layouts. Run this in the UI's
-- query page, then select from gpufetto_work, gpufetto_wait or gpufetto_idle.

-- Every kernel, copy, fill and barrier, with the host call that launched it.
CREATE OR REPLACE PERFETTO TABLE gpufetto_work AS
WITH
  prefixed AS (
    SELECT slice.*, iif(extract_arg(arg_set_id, 'kind') IS NULL, 'debug.', '') AS prefix FROM slice
  ),
  launch AS MATERIALIZED (
    SELECT flow.slice_in AS work_id, call.id, call.ts, call.dur, thread_track.utid
    FROM flow
    JOIN slice AS call ON call.id = flow.slice_out
    JOIN thread_track ON thread_track.id = call.track_id
    GROUP BY flow.slice_in
  )
SELECT
  work.id,
  work.ts,
  work.dur,
  work.name,
  cast(extract_arg(work.arg_set_id, prefix || 'kind') AS TEXT) AS kind,
  cast(extract_arg(work.arg_set_id, prefix || 'gpu') AS INT) AS gpu,
  cast(extract_arg(work.arg_set_id, prefix || 'stream') AS INT) AS stream,
  cast(coalesce(extract_arg(work.arg_set_id, 'upid'), process_track.upid) AS INT) AS upid,
  cast(extract_arg(work.arg_set_id, prefix || 'direction') AS TEXT) AS direction,
  cast(extract_arg(work.arg_set_id, prefix || 'bytes') AS INT) AS bytes,
  cast(extract_arg(work.arg_set_id, prefix || 'range') AS TEXT) AS range_name,
  launch.id AS launch_id,
  launch.ts AS launch_ts,
  launch.dur AS launch_dur,
  launch.utid AS launch_utid
FROM prefixed AS work
LEFT JOIN process_track ON process_track.id = work.track_id
LEFT JOIN launch ON launch.work_id = work.id
WHERE extract_arg(work.arg_set_id, prefix || 'kind') IN ('kernel', 'copy', 'fill', 'barrier')
  AND extract_arg(work.arg_set_id, prefix || 'gpu') IS NOT NULL
ORDER BY work.id;

-- Work that waited for work on another stream.
CREATE OR REPLACE PERFETTO TABLE gpufetto_wait AS
SELECT waiter.id AS waiter_id, source.id AS source_id, source.kind AS source_kind, source.ts + source.dur AS source_end
FROM flow
JOIN gpufetto_work AS source ON source.id = flow.slice_out
JOIN gpufetto_work AS waiter ON waiter.id = flow.slice_in;

-- Idle time is worked out for each GPU, and again for each stream: a stream that
-- waits for another's kernel is idle although its GPU is not.
CREATE OR REPLACE PERFETTO TABLE _gpufetto_lane_work AS
SELECT dense_rank() OVER (ORDER BY gpu, lane_upid, lane_stream) AS lane, *
FROM (
  SELECT NULL AS lane_upid, NULL AS lane_stream, * FROM gpufetto_work
  UNION ALL
  SELECT upid, stream, * FROM gpufetto_work
);

-- Each GPU (stream is NULL) and each stream, from its first kernel to its last.
CREATE OR REPLACE PERFETTO TABLE gpufetto_lane AS
SELECT lane, gpu, lane_upid AS upid, lane_stream AS stream, min(ts) AS ts, max(ts + dur) - min(ts) AS dur, count() AS kernels
FROM _gpufetto_lane_work
WHERE kind = 'kernel'
GROUP BY lane;

-- The gaps between kernels, each cut where the next kernel's launch returned.
-- Until then the host was late. After it, the kernel was waiting for something.
CREATE OR REPLACE PERFETTO TABLE _gpufetto_piece AS
WITH
  kernel AS (
    SELECT *, max(ts + dur) OVER (PARTITION BY lane ORDER BY ts, id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS idle_since
    FROM _gpufetto_lane_work
    WHERE kind = 'kernel'
  ),
  last_wait AS MATERIALIZED (SELECT waiter_id, source_kind, max(source_end) FROM gpufetto_wait GROUP BY waiter_id),
  gap AS MATERIALIZED (
    SELECT
      lane, idle_since, ts, launch_utid,
      max(idle_since, min(ts, coalesce(launch_ts + launch_dur, 0))) AS launched,
      CASE
        WHEN launch_id IS NULL THEN 'launch not in the trace'
        WHEN source_kind IN ('copy', 'fill') THEN 'waiting for a copy'
        WHEN source_kind IS NOT NULL THEN 'waiting for another stream'
        ELSE 'launch latency'
      END AS cause
    FROM kernel
    LEFT JOIN last_wait ON waiter_id = id
    WHERE idle_since < ts
  )
SELECT row_number() OVER () AS id, *
FROM (
  SELECT lane, idle_since AS ts, launched AS ts_end, 'host late' AS cause, launch_utid AS utid FROM gap
  UNION ALL
  SELECT lane, launched, ts, cause, NULL FROM gap
)
WHERE ts < ts_end;

-- A running copy explains a gap better than anything else. Pieces of a lane never
-- overlap, so adding a piece's id at its start and taking it away at its end
-- leaves, at each moment, the id of the piece that is current.
CREATE OR REPLACE PERFETTO TABLE _gpufetto_explained AS
WITH
  edge(lane, ts, piece, copies) AS (
    SELECT lane, ts, id, 0 FROM _gpufetto_piece
    UNION ALL SELECT lane, ts_end, -id, 0 FROM _gpufetto_piece
    UNION ALL SELECT lane, ts, 0, 1 FROM _gpufetto_lane_work WHERE kind IN ('copy', 'fill')
    UNION ALL SELECT lane, ts + dur, 0, -1 FROM _gpufetto_lane_work WHERE kind IN ('copy', 'fill')
  ),
  moment AS MATERIALIZED (
    SELECT lane, ts, lead(ts) OVER timeline AS ts_end, sum(sum(piece)) OVER timeline AS piece, sum(sum(copies)) OVER timeline AS copies
    FROM edge
    GROUP BY lane, ts
    WINDOW timeline AS (PARTITION BY lane ORDER BY ts)
  )
SELECT
  moment.lane, moment.ts, moment.ts_end,
  iif(copies > 0, 'waiting for a copy', piece.cause) AS cause,
  iif(copies > 0 OR lane.stream IS NOT NULL, NULL, piece.utid) AS utid
FROM moment
CROSS JOIN _gpufetto_piece AS piece ON piece.id = moment.piece
CROSS JOIN gpufetto_lane AS lane ON lane.lane = moment.lane;

-- Every idle stretch of every lane, with its cause. Where the trace has
-- scheduling, a GPU's 'host late' is split by what the launching thread was doing.
CREATE OR REPLACE PERFETTO TABLE gpufetto_idle AS
WITH
  late AS MATERIALIZED (SELECT * FROM _gpufetto_explained WHERE utid IS NOT NULL),
  state AS MATERIALIZED (
    SELECT
      lane, utid, ts,
      -- A state with no end lasts only if it is the thread's last. Otherwise its end was missed.
      iif(dur >= 0, ts + dur, iif(lead(ts) OVER (PARTITION BY lane, utid ORDER BY ts) IS NULL, trace_end(), ts)) AS ts_end,
      CASE WHEN state = 'Running' THEN 1 WHEN state GLOB 'R*' THEN 2 WHEN io_wait OR state GLOB 'D*' THEN 4 ELSE 3 END AS code
    FROM (SELECT DISTINCT lane, utid FROM late)
    CROSS JOIN thread_state USING (utid)
  ),
  edge(lane, utid, ts, is_late, code) AS (
    SELECT lane, utid, ts, 1, 0 FROM late
    UNION ALL SELECT lane, utid, ts_end, -1, 0 FROM late
    UNION ALL SELECT lane, utid, ts, 0, code FROM state
    UNION ALL SELECT lane, utid, ts_end, 0, -code FROM state
  ),
  moment AS (
    SELECT lane, ts, lead(ts) OVER timeline AS ts_end, sum(sum(is_late)) OVER timeline AS is_late, sum(sum(code)) OVER timeline AS code
    FROM edge
    GROUP BY lane, utid, ts
    WINDOW timeline AS (PARTITION BY lane, utid ORDER BY ts)
  ),
  stretch(lane, ts, ts_end, cause) AS (
    SELECT
      lane, ts, ts_end,
      'host late' || CASE code
        WHEN 1 THEN ': running' WHEN 2 THEN ': runnable but off CPU' WHEN 3 THEN ': sleeping' WHEN 4 THEN ': in I/O' ELSE ''
      END
    FROM moment
    WHERE is_late > 0
    UNION ALL
    SELECT lane, ts, ts_end, cause FROM _gpufetto_explained WHERE utid IS NULL
  )
SELECT stretch.lane, gpu, upid, stream, stretch.ts, ts_end - stretch.ts AS dur, cause
FROM stretch
JOIN gpufetto_lane USING (lane);

-- For each GPU, the time in collectives and how much of it ran beside other kernels.
CREATE OR REPLACE PERFETTO TABLE gpufetto_communication AS
WITH
  kernel AS MATERIALIZED (
    SELECT gpu, ts, dur, lower(name) GLOB '*[nr]ccl*' OR lower(name) GLOB '*oneccl*' OR lower(name) GLOB '*nvshmem*' AS talks
    FROM gpufetto_work
    WHERE kind = 'kernel'
  ),
  edge(gpu, ts, talking, computing) AS (
    SELECT gpu, ts, talks, NOT talks FROM kernel
    UNION ALL SELECT gpu, ts + dur, -talks, -(NOT talks) FROM kernel
  ),
  moment AS (
    SELECT gpu, lead(ts) OVER timeline - ts AS dur, sum(sum(talking)) OVER timeline AS talking, sum(sum(computing)) OVER timeline AS computing
    FROM edge
    GROUP BY gpu, ts
    WINDOW timeline AS (PARTITION BY gpu ORDER BY ts)
  )
SELECT gpu, sum(dur) AS dur, sum(iif(computing > 0, dur, 0)) AS overlapped_dur
FROM moment
WHERE talking > 0
GROUP BY gpu;
