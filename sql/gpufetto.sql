-- Tables over a gpufetto trace, the same for both layouts. Run this in the UI's
-- query page, then select from gpufetto_work, gpufetto_wait, gpufetto_idle, gpufetto_collective
-- or gpufetto_counter.

CREATE OR REPLACE PERFETTO TABLE _gpufetto_recorded AS
WITH
  prefixed AS (
    SELECT slice.*, iif(extract_arg(arg_set_id, 'kind') IS NULL, 'debug.', '') AS prefix FROM slice
  ),
  launch AS MATERIALIZED (
    SELECT flow.slice_in AS work_id, call.id, call.ts, call.dur, thread_track.utid
    FROM flow
    JOIN slice AS source ON source.id = flow.slice_out
    -- If a launch was written before its work arrived, some arrows start at a child that begins with it.
    LEFT JOIN slice AS parent ON parent.id = source.parent_id AND parent.ts = source.ts AND source.category = 'late_work'
    JOIN slice AS call ON call.id = coalesce(parent.id, source.id)
    JOIN thread_track ON thread_track.id = call.track_id
    GROUP BY flow.slice_in
  )
SELECT
  work.id,
  work.ts,
  work.dur,
  -- A kernel's slice has only a short form of its name.
  cast(coalesce(extract_arg(work.arg_set_id, prefix || 'kernel_demangled_name'), work.name) AS TEXT) AS name,
  cast(extract_arg(work.arg_set_id, prefix || 'kind') AS TEXT) AS kind,
  -- Each machine numbers its GPUs from 0.
  cast(extract_arg(work.arg_set_id, prefix || 'gpu') AS INT) + 1000 * coalesce(track.machine_id, 0) AS gpu,
  cast(extract_arg(work.arg_set_id, prefix || 'stream') AS INT) AS stream,
  cast(coalesce(extract_arg(work.arg_set_id, 'upid'), process_track.upid) AS INT) AS upid,
  cast(extract_arg(work.arg_set_id, prefix || 'direction') AS TEXT) AS direction,
  cast(extract_arg(work.arg_set_id, prefix || 'bytes') AS INT) AS bytes,
  cast(extract_arg(work.arg_set_id, prefix || 'range') AS TEXT) AS range_name,
  cast(extract_arg(work.arg_set_id, prefix || 'source_line') AS TEXT) AS source_line,
  cast(extract_arg(work.arg_set_id, prefix || 'collective') AS TEXT) AS operation,
  extract_arg(work.arg_set_id, prefix || 'after_memory_operation') IS NOT NULL AS is_after_memory_operation,
  work.arg_set_id,
  prefix,
  launch.id AS launch_id,
  launch.ts AS launch_ts,
  launch.dur AS launch_dur,
  launch.utid AS launch_utid
FROM prefixed AS work
JOIN track ON track.id = work.track_id
LEFT JOIN process_track ON process_track.id = work.track_id
LEFT JOIN launch ON launch.work_id = work.id
WHERE extract_arg(work.arg_set_id, prefix || 'kind') IN ('kernel', 'copy', 'fill', 'barrier')
  AND extract_arg(work.arg_set_id, prefix || 'gpu') IS NOT NULL
ORDER BY work.id;

-- PyTorch's autograd thread works for the one that called backward(). So what it launches
-- outside any range of its own belongs to the range that is open on that thread.
CREATE OR REPLACE PERFETTO TABLE _gpufetto_callers_range AS
WITH
  autograd AS MATERIALIZED (SELECT utid FROM thread WHERE name GLOB 'pt_autograd*'),
  callers_range AS MATERIALIZED (
    SELECT slice.id, ts, dur, depth, upid
    FROM slice JOIN thread_track ON thread_track.id = track_id JOIN thread USING (utid)
    WHERE category IN ('range', 'user_annotation')
      AND utid IN (SELECT launch_utid FROM _gpufetto_recorded EXCEPT SELECT utid FROM autograd)
  ),
  edge AS MATERIALIZED (
    SELECT row_number() OVER (ORDER BY ts, level) AS number, *
    FROM (
      SELECT id, upid, ts, depth AS level FROM callers_range
      UNION ALL SELECT id, upid, ts + dur, -1 - depth FROM callers_range WHERE dur >= 0
    )
  ),
  latest AS MATERIALIZED (
    SELECT work_id, max(number) OVER (PARTITION BY upid ORDER BY ts) AS number
    FROM (
      SELECT upid, ts, number, NULL AS work_id FROM edge
      UNION ALL SELECT upid, launch_ts, NULL, id FROM _gpufetto_recorded WHERE range_name IS NULL AND launch_utid IN autograd
    )
  )
SELECT
  work_id,
  CASE WHEN level >= 0 THEN (SELECT name FROM slice WHERE id = edge.id) ELSE (
    SELECT name FROM ancestor_slice(edge.id) WHERE category IN ('range', 'user_annotation') ORDER BY depth DESC LIMIT 1
  ) END AS name
FROM latest JOIN edge USING (number)
WHERE work_id IS NOT NULL
ORDER BY work_id;

-- Every kernel, copy, fill and barrier, with the host call that launched it.
CREATE OR REPLACE PERFETTO TABLE gpufetto_work AS
WITH named AS (
  SELECT work.*, coalesce(range_name, callers.name) AS full_name
  FROM _gpufetto_recorded AS work
  LEFT JOIN _gpufetto_callers_range AS callers ON work_id = work.id
)
SELECT
  id, ts, dur, name, kind, gpu, stream, upid, direction, bytes,
  -- Without what XLA wraps a scope in, and what PyTorch's emit_nvtx appends to an operator.
  CASE
    WHEN full_name GLOB 'Thunk:#name=*#'
      THEN substr(full_name, 13, min(instr(full_name || ',hlo_op=', ',hlo_op='), length(full_name)) - 13)
    WHEN full_name GLOB 'Thunk:#hlo_op=*#' OR full_name GLOB 'XlaModule:#hlo_module=*#'
      THEN substr(substr(full_name, 1, min(instr(full_name || ',', ','), length(full_name)) - 1), instr(full_name, '=') + 1)
    ELSE substr(full_name, 1, min(instr(full_name || ', op_id = ', ', op_id = '), instr(full_name || ', seq = ', ', seq = ')) - 1)
  END AS range_name,
  launch_id, launch_ts, launch_dur, launch_utid, source_line
FROM named
ORDER BY id;

-- The kernels and copies that have a collective's args. A collective may have several parts, and
-- first_id is the first of them. It is NULL if that one is not in the trace.
CREATE OR REPLACE PERFETTO TABLE _gpufetto_collective_part AS
WITH
  described AS MATERIALIZED (
    SELECT
      id, ts, dur, kind, gpu, stream, upid, operation,
      cast(coalesce(extract_arg(arg_set_id, prefix || 'collective_bytes'), iif(kind = 'kernel', bytes, NULL)) AS INT) AS bytes,
      cast(extract_arg(arg_set_id, prefix || 'communicator') AS TEXT) AS communicator,
      cast(extract_arg(arg_set_id, prefix || 'group_size') AS INT) AS group_size,
      cast(extract_arg(arg_set_id, prefix || 'group_rank') AS INT) AS group_rank,
      cast(extract_arg(arg_set_id, prefix || 'sequence') AS INT) AS sequence,
      cast(extract_arg(arg_set_id, prefix || 'replay') AS INT) AS replay,
      cast(extract_arg(arg_set_id, prefix || 'part') AS INT) AS part,
      cast(extract_arg(arg_set_id, prefix || 'parts') AS INT) AS parts,
      extract_arg(arg_set_id, prefix || 'unfinished') IS NULL AS is_finished
    FROM _gpufetto_recorded
    WHERE operation IS NOT NULL
  ),
  counted AS (
    SELECT *, sum(part IS 1) OVER (PARTITION BY upid, gpu, communicator, sequence, replay ORDER BY ts, part) AS number
    FROM described
  )
SELECT *, iif(part IS NULL, id, max(iif(part = 1, id, NULL)) OVER (PARTITION BY upid, gpu, communicator, sequence, replay, number)) AS first_id
FROM counted
ORDER BY id;

-- Each collective on the copy engines, from its first copy to its last. It waits for the other ranks
-- between them.
CREATE OR REPLACE PERFETTO TABLE _gpufetto_copy_collective AS
SELECT gpu, upid, stream, min(ts) AS ts, max(ts + dur) - min(ts) AS dur
FROM _gpufetto_collective_part
WHERE kind != 'kernel'
GROUP BY coalesce(first_id, id);

-- Work that waited for work on another stream.
CREATE OR REPLACE PERFETTO TABLE gpufetto_wait AS
SELECT waiter.id AS waiter_id, source.id AS source_id, source.kind AS source_kind, source.ts + source.dur AS source_end
FROM flow
JOIN gpufetto_work AS source ON source.id = flow.slice_out
JOIN gpufetto_work AS waiter ON waiter.id = flow.slice_in;

-- When what each work waited for on other streams ended. A stream's copies and fills pass
-- their waits on to the next kernel, so they count as one run with it.
CREATE OR REPLACE PERFETTO TABLE _gpufetto_held AS
WITH
  -- A wait call with no known source names no stream either, so it counts for the next work on each.
  unknown_wait AS MATERIALIZED (
    SELECT upid, call.ts
    FROM slice AS call JOIN thread_track ON thread_track.id = call.track_id JOIN thread USING (utid)
    WHERE (call.name GLOB '*StreamWaitEvent*' OR call.name GLOB '*CtxWaitEvent*')
      AND coalesce(
        extract_arg(call.arg_set_id, 'debug.wait_on_stream'),
        extract_arg(call.arg_set_id, 'debug.wait_on_cuda_event_record_corr_id'),
        extract_arg(call.arg_set_id, 'debug.status')
      ) IS NULL
      AND NOT EXISTS (SELECT 1 FROM slice WHERE id = call.parent_id AND name GLOB '*WaitEvent*')
  ),
  launched AS (
    SELECT *, max(iif(id IS NULL, launch_ts, NULL)) OVER (PARTITION BY upid ORDER BY launch_ts, id IS NULL) AS waited_at
    FROM (
      SELECT id, ts, kind, gpu, stream, upid, launch_ts, is_after_memory_operation FROM _gpufetto_recorded
      UNION ALL SELECT NULL, NULL, NULL, NULL, NULL, upid, ts, NULL FROM unknown_wait
    )
  ),
  queued AS MATERIALIZED (
    SELECT
      id, ts, kind, gpu, stream, upid, is_after_memory_operation,
      sum(kind = 'kernel') OVER queue - (kind = 'kernel') AS run,
      waited_at >= coalesce(lag(launch_ts) OVER queue, 0) AS has_unknown_source
    FROM launched
    WHERE id IS NOT NULL
    WINDOW queue AS (PARTITION BY gpu, upid, stream ORDER BY ts, id)
  ),
  behind_kernel AS MATERIALIZED (
    SELECT id, max(iif(source_kind IN ('copy', 'fill'), NULL, source_end)) OVER (PARTITION BY gpu, upid, stream, run ORDER BY ts, id) AS until
    FROM queued LEFT JOIN gpufetto_wait ON waiter_id = id
    WHERE kind != 'kernel'
  ),
  own AS MATERIALIZED (
    SELECT
      waiter_id,
      max(iif(source_kind IN ('copy', 'fill'), source_end, NULL)) AS copy_end,
      max(iif(source_kind IN ('copy', 'fill'), until, source_end)) AS kernel_end
    FROM gpufetto_wait LEFT JOIN behind_kernel ON id = source_id
    GROUP BY waiter_id
  )
SELECT
  id AS work_id,
  coalesce(max(copy_end) OVER whole_run, 0) AS copy_end,
  coalesce(max(kernel_end) OVER whole_run, 0) AS kernel_end,
  coalesce(max(has_unknown_source) OVER whole_run, 0) AS has_unknown_source,
  max(is_after_memory_operation) OVER whole_run AS has_memory_operation
FROM queued LEFT JOIN own ON waiter_id = id
WINDOW whole_run AS (PARTITION BY gpu, upid, stream, run)
ORDER BY id;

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

-- The windows in which each process was recorded, as torch.profiler.schedule makes them. Each ends
-- with a note. The table is empty unless some process has work after such a note.
CREATE OR REPLACE PERFETTO TABLE _gpufetto_window AS
WITH
  ending AS MATERIALIZED (
    SELECT upid, ts
    FROM slice JOIN process_track ON process_track.id = track_id
    WHERE category = 'gpufetto' AND slice.name = 'Recording ended'
  ),
  last_work AS MATERIALIZED (SELECT upid, max(ts) AS ts FROM gpufetto_work GROUP BY upid),
  -- This has one row or none, so joining it spares an ordinary trace the scans below.
  resumed AS MATERIALIZED (
    SELECT 1 FROM ending JOIN last_work USING (upid) WHERE ending.ts < last_work.ts LIMIT 1
  ),
  event(upid, ts, ts_end, is_ending) AS (
    SELECT upid, ts, ts + max(dur, 0), 0
    FROM resumed CROSS JOIN slice JOIN thread_track ON thread_track.id = track_id JOIN thread USING (utid)
    UNION ALL SELECT upid, ts, ts + dur, 0 FROM resumed CROSS JOIN gpufetto_work
    UNION ALL SELECT upid, ts, ts, 1 FROM resumed CROSS JOIN ending
  ),
  numbered AS (
    SELECT *, sum(is_ending) OVER (PARTITION BY upid ORDER BY ts, is_ending) - is_ending AS number FROM event
  )
SELECT upid, min(ts) AS ts, max(ts_end) AS ts_end, max(max(ts_end)) OVER (PARTITION BY upid) AS process_end
FROM numbered
GROUP BY upid, number;

-- The ends of the pauses in which none of a lane's processes was recorded. The time between one
-- process's end and another's start is no pause, since a recording of both would have covered it.
CREATE OR REPLACE PERFETTO TABLE _gpufetto_resumption AS
SELECT lane, ts
FROM (
  SELECT lane, ts, max(ts_end) OVER earlier AS recorded_until, max(process_end) OVER earlier AS alive_until
  FROM (SELECT DISTINCT lane, upid FROM _gpufetto_lane_work) JOIN _gpufetto_window USING (upid)
  WINDOW earlier AS (PARTITION BY lane ORDER BY ts ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
)
WHERE recorded_until < ts AND ts <= alive_until
ORDER BY lane, ts;

-- The gaps between the kernels of a window, each cut where the next kernel's launch returned.
-- Until then the host was late. After it, the kernel was waiting for something.
CREATE OR REPLACE PERFETTO TABLE _gpufetto_piece AS
WITH
  kernel AS (
    SELECT *, max(ts + dur) OVER (PARTITION BY lane ORDER BY ts, id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS idle_since
    FROM _gpufetto_lane_work
    WHERE kind = 'kernel'
  ),
  gap AS MATERIALIZED (
    SELECT
      lane, idle_since, ts, launch_utid,
      max(idle_since, min(ts, coalesce(launch_ts + launch_dur, 0))) AS launched,
      CASE
        WHEN launch_id IS NULL THEN 'launch not in the trace'
        WHEN copy_end > kernel_end THEN 'waiting for a copy'
        WHEN kernel_end > 0 THEN 'waiting for another stream'
        WHEN has_unknown_source THEN 'waiting for an event, source unknown'
        WHEN has_memory_operation THEN 'waiting for a stream memory operation'
        ELSE 'launch latency'
      END AS cause,
      -- A copy that was itself held up by a kernel is to blame only from that kernel's end.
      iif(launch_id IS NOT NULL AND copy_end > kernel_end, min(ts, kernel_end), 0) AS released
    FROM kernel
    JOIN _gpufetto_held ON work_id = id
    WHERE idle_since < ts
      AND NOT EXISTS (
        SELECT 1 FROM _gpufetto_resumption AS resumption
        WHERE resumption.lane = kernel.lane AND resumption.ts > idle_since AND resumption.ts <= kernel.ts
      )
  )
SELECT row_number() OVER () AS id, *
FROM (
  SELECT lane, idle_since AS ts, launched AS ts_end, 'host late' AS cause, launch_utid AS utid FROM gap
  UNION ALL SELECT lane, launched, released, 'waiting for another stream', NULL FROM gap
  UNION ALL SELECT lane, max(launched, released), ts, cause, NULL FROM gap
)
WHERE ts < ts_end;

-- A collective on the copy engines explains a gap best, and any other running copy comes next.
-- Another process's work explains it better than latency. Pieces of a lane never overlap, so adding a
-- piece's id at its start and taking it away at its end leaves the id of the piece that is current.
CREATE OR REPLACE PERFETTO TABLE _gpufetto_explained AS
WITH
  shared_gpu AS MATERIALIZED (SELECT gpu FROM gpufetto_work GROUP BY gpu HAVING min(upid) < max(upid)),
  other AS MATERIALIZED (
    SELECT lane, work.ts, work.dur
    FROM gpufetto_lane AS lane
    CROSS JOIN gpufetto_work AS work ON work.gpu = lane.gpu AND work.upid != lane.upid
    WHERE lane.gpu IN shared_gpu
  ),
  collective AS MATERIALIZED (
    SELECT lane, copied.ts, copied.dur
    FROM _gpufetto_copy_collective AS copied
    CROSS JOIN gpufetto_lane AS lane
      ON lane.gpu = copied.gpu AND (lane.stream IS NULL OR (lane.upid = copied.upid AND lane.stream = copied.stream))
  ),
  edge(lane, ts, piece, copies, others, collectives) AS (
    SELECT lane, ts, id, 0, 0, 0 FROM _gpufetto_piece
    UNION ALL SELECT lane, ts_end, -id, 0, 0, 0 FROM _gpufetto_piece
    UNION ALL SELECT lane, ts, 0, 1, 0, 0 FROM _gpufetto_lane_work WHERE kind IN ('copy', 'fill')
    UNION ALL SELECT lane, ts + dur, 0, -1, 0, 0 FROM _gpufetto_lane_work WHERE kind IN ('copy', 'fill')
    UNION ALL SELECT lane, ts, 0, 0, 1, 0 FROM other
    UNION ALL SELECT lane, ts + dur, 0, 0, -1, 0 FROM other
    UNION ALL SELECT lane, ts, 0, 0, 0, 1 FROM collective
    UNION ALL SELECT lane, ts + dur, 0, 0, 0, -1 FROM collective
  ),
  moment AS MATERIALIZED (
    SELECT
      lane, ts, lead(ts) OVER timeline AS ts_end, sum(sum(piece)) OVER timeline AS piece,
      sum(sum(copies)) OVER timeline AS copies, sum(sum(others)) OVER timeline AS others,
      sum(sum(collectives)) OVER timeline AS collectives
    FROM edge
    GROUP BY lane, ts
    WINDOW timeline AS (PARTITION BY lane ORDER BY ts)
  )
SELECT
  moment.lane, moment.ts, moment.ts_end,
  CASE
    WHEN collectives > 0 THEN 'waiting for a collective'
    WHEN copies > 0 THEN 'waiting for a copy'
    WHEN others > 0 AND piece.cause = 'launch latency' THEN 'another process had the GPU'
    ELSE piece.cause
  END AS cause,
  iif(copies > 0 OR collectives > 0 OR lane.stream IS NOT NULL, NULL, piece.utid) AS utid
FROM moment
CROSS JOIN _gpufetto_piece AS piece ON piece.id = moment.piece
CROSS JOIN gpufetto_lane AS lane ON lane.lane = moment.lane;

-- Every idle stretch of every lane, with its cause. Where the trace has
-- scheduling, a GPU's 'host late' is split by what the launching thread was doing,
-- and waker_utid is the thread that ended its sleep.
CREATE OR REPLACE PERFETTO TABLE gpufetto_idle AS
WITH
  late AS MATERIALIZED (SELECT * FROM _gpufetto_explained WHERE utid IS NOT NULL),
  state AS MATERIALIZED (
    SELECT
      lane, utid, ts,
      -- A state with no end lasts only if it is the thread's last. Otherwise its end was missed.
      iif(dur >= 0, ts + dur, iif(lead(ts) OVER life IS NULL, trace_end(), ts)) AS ts_end,
      CASE WHEN state = 'Running' THEN 1 WHEN state GLOB 'R*' THEN 2 WHEN io_wait OR state GLOB 'D*' THEN 4 ELSE 3 END AS code,
      iif(state GLOB 'R*', 0, coalesce(lead(waker_utid) OVER life, 0)) AS waker
    FROM (SELECT DISTINCT lane, utid FROM late)
    CROSS JOIN thread_state USING (utid)
    WINDOW life AS (PARTITION BY lane, utid ORDER BY ts)
  ),
  edge(lane, utid, ts, is_late, code, waker) AS (
    SELECT lane, utid, ts, 1, 0, 0 FROM late
    UNION ALL SELECT lane, utid, ts_end, -1, 0, 0 FROM late
    UNION ALL SELECT lane, utid, ts, 0, code, waker FROM state
    UNION ALL SELECT lane, utid, ts_end, 0, -code, -waker FROM state
  ),
  moment AS (
    SELECT
      lane, ts, lead(ts) OVER timeline AS ts_end, sum(sum(is_late)) OVER timeline AS is_late,
      sum(sum(code)) OVER timeline AS code, sum(sum(waker)) OVER timeline AS waker
    FROM edge
    GROUP BY lane, utid, ts
    WINDOW timeline AS (PARTITION BY lane, utid ORDER BY ts)
  ),
  stretch(lane, ts, ts_end, cause, waker_utid) AS (
    SELECT
      lane, ts, ts_end,
      'host late' || CASE code
        WHEN 1 THEN ': running' WHEN 2 THEN ': runnable but off CPU' WHEN 3 THEN ': sleeping' WHEN 4 THEN ': in I/O' ELSE ''
      END,
      nullif(waker, 0)
    FROM moment
    WHERE is_late > 0
    UNION ALL
    SELECT lane, ts, ts_end, cause, NULL FROM _gpufetto_explained WHERE utid IS NULL
  )
SELECT stretch.lane, gpu, upid, stream, stretch.ts, ts_end - stretch.ts AS dur, cause, waker_utid
FROM stretch
JOIN gpufetto_lane USING (lane);

-- Each rank's share in each collective. One that ran as several kernels, or as copies, has one row,
-- with the id of the first and the time of them all. The rank whose row is shortest came last, and the
-- others waited for it. Only rows with a sequence number are paired, and no sends or receives.
CREATE OR REPLACE PERFETTO TABLE gpufetto_collective AS
WITH
  whole AS MATERIALIZED (
    SELECT first_id AS id, max(ts + dur) AS ts_end, count() AS recorded, sum(is_finished) AS finished
    FROM _gpufetto_collective_part
    WHERE first_id IS NOT NULL
    GROUP BY first_id
  ),
  described AS MATERIALIZED (
    SELECT
      id, ts, ts_end - ts AS dur, gpu, upid, operation, communicator, group_size, group_rank, sequence, replay,
      -- The size would give a false bandwidth for a collective that has lost some of its parts.
      iif(recorded < parts, NULL, bytes) AS bytes,
      coalesce(parts, 1) AS parts,
      iif(finished < coalesce(parts, 1), 1, NULL) AS unfinished
    FROM whole JOIN _gpufetto_collective_part USING (id)
  ),
  paired AS (
    SELECT id, dur - min(dur) OVER ranks AS wait_dur, first_value(upid) OVER ranks AS last_upid, count() OVER ranks AS kernels, count(unfinished) OVER ranks AS unfinished
    FROM described
    WHERE communicator IS NOT NULL AND sequence IS NOT NULL AND operation NOT IN ('send', 'recv', 'send_recv')
    WINDOW ranks AS (PARTITION BY communicator, operation, sequence, replay ORDER BY dur, id ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)
  )
SELECT id, ts, dur, gpu, upid, operation, bytes, communicator, group_size, group_rank, sequence, replay, wait_dur, last_upid, parts
FROM described LEFT JOIN (SELECT id, wait_dur, last_upid FROM paired WHERE kernels > 1 AND unfinished = 0) USING (id)
ORDER BY id;

-- For each GPU, the time in collectives and how much of it ran beside other kernels.
CREATE OR REPLACE PERFETTO TABLE gpufetto_communication AS
WITH
  library(name) AS (
    VALUES ('nccl'), ('rccl'), ('oneccl'), ('msccl'), ('nvshmem'), ('rocshmem'), ('deep_ep'), ('deepep'), ('dpsk::ep::'), ('multimem'), ('symmetric_memory'), ('quickreduce')
  ),
  camel_case(name) AS (VALUES ('AllReduce'), ('AllGather'), ('ReduceScatter'), ('AllToAll')),
  -- These count only at the start of a word, so that small_gather does not.
  collective(name) AS (
    VALUES ('all_reduce'), ('allreduce'), ('all_gather'), ('allgather'), ('reduce_scatter'), ('reducescatter'), ('all_to_all'), ('alltoall'), ('cross_device_reduce')
  ),
  talker AS MATERIALIZED (
    SELECT name FROM (SELECT DISTINCT name FROM gpufetto_work) AS work
    WHERE EXISTS (SELECT 1 FROM library WHERE instr(lower(work.name), name))
      OR EXISTS (SELECT 1 FROM camel_case WHERE instr(work.name, name))
      OR EXISTS (SELECT 1 FROM collective WHERE ' ' || lower(work.name) GLOB '*[^a-z]' || name || '*')
  ),
  kernel AS MATERIALIZED (
    SELECT
      gpu, work.ts, work.dur,
      work.name IN talker OR work.id IN (SELECT id FROM _gpufetto_collective_part)
        OR coalesce(extract_arg(arg_set_id, 'Collective name'), extract_arg(arg_set_id, 'debug.Collective name')) IS NOT NULL AS talks
    FROM gpufetto_work AS work JOIN slice USING (id)
    WHERE kind = 'kernel'
  ),
  edge(gpu, ts, talking, computing) AS (
    SELECT gpu, ts, talks, NOT talks FROM kernel
    UNION ALL SELECT gpu, ts + dur, -talks, -(NOT talks) FROM kernel
    UNION ALL SELECT gpu, ts, 1, 0 FROM _gpufetto_copy_collective
    UNION ALL SELECT gpu, ts + dur, -1, 0 FROM _gpufetto_copy_collective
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

-- The readings of each GPU's counters. A value holds until the next one of its name.
CREATE OR REPLACE PERFETTO TABLE gpufetto_counter AS
WITH
  gpu_reading AS MATERIALIZED (
    SELECT
      track_id, ts, gpu_id AS gpu, name, unit, value,
      lag(value) OVER (PARTITION BY track_id ORDER BY ts, counter.id) AS value_before
    FROM counter JOIN gpu_counter_track AS gauge ON gauge.id = track_id
  ),
  -- Perfetto v55 moves each value to the reading before it, and leaves a 0 in the last. Its values
  -- are moved back, and the first is lost. SQL cannot ask for the version, so it looks for
  -- `stats.machine_id`, which v56 added.
  shift AS MATERIALIZED (
    SELECT count() = 0 AS is_early FROM pragma_table_info('stats') WHERE name = 'machine_id'
  ),
  reading(track_id, ts, gpu, name, unit, value) AS (
    SELECT track_id, ts, gpu, name, unit, iif(is_early, value_before, value)
    FROM gpu_reading, shift
    UNION ALL
    SELECT own.id, ts, cast(substr(device.name, 5) AS INT), own.name, own.unit, value
    FROM counter_track AS own JOIN track USING (id)
    JOIN track AS folder ON folder.id = track.parent_id
    JOIN track AS device ON device.id = folder.parent_id
    JOIN counter ON counter.track_id = own.id
    WHERE folder.name = 'Counters' AND device.name GLOB 'GPU [0-9]*'
  )
SELECT ts, gpu + 1000 * coalesce(machine_id, 0) AS gpu, reading.name, unit, value
FROM reading JOIN track ON track.id = track_id
WHERE value IS NOT NULL
ORDER BY ts;
