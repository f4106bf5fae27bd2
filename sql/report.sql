-- The whole of `gpufetto report`, as one JSON value. Runs after gpufetto.sql.
WITH
  cause AS MATERIALIZED (SELECT lane, cause, sum(dur) AS ns FROM gpufetto_idle GROUP BY lane, cause ORDER BY ns DESC),
  lane AS MATERIALIZED (
    SELECT
      gpufetto_lane.*,
      (SELECT coalesce(sum(ns), 0) FROM cause WHERE cause.lane = gpufetto_lane.lane) AS idle_ns,
      (SELECT json_group_array(json_object('cause', cause, 'ns', ns)) FROM cause WHERE cause.lane = gpufetto_lane.lane) AS idle
    FROM gpufetto_lane
  ),
  delay AS (
    SELECT gpu, ts - launch_ts AS ns, cume_dist() OVER (PARTITION BY gpu ORDER BY ts - launch_ts) AS share
    FROM gpufetto_work
    WHERE kind = 'kernel' AND launch_id IS NOT NULL
  )
SELECT hex(json_object(
  'kernels', (
    SELECT json_group_array(json_object('name', name, 'count', n, 'total_ns', total, 'mean_ns', total / n))
    FROM (SELECT name, count() AS n, sum(dur) AS total FROM gpufetto_work WHERE kind = 'kernel' GROUP BY name ORDER BY total DESC LIMIT 10)
  ),
  'copies', (
    SELECT json_group_array(json_object('direction', direction, 'count', n, 'bytes', bytes, 'total_ns', total))
    FROM (SELECT direction, count() AS n, sum(bytes) AS bytes, sum(dur) AS total FROM gpufetto_work WHERE kind = 'copy' GROUP BY direction ORDER BY total DESC)
  ),
  'launch_delay', (
    SELECT json_group_array(json_object('gpu', gpu, 'median_ns', median, 'p99_ns', p99, 'max_ns', longest))
    FROM (SELECT gpu, min(iif(share >= 0.5, ns, NULL)) AS median, min(iif(share >= 0.99, ns, NULL)) AS p99, max(ns) AS longest FROM delay GROUP BY gpu)
  ),
  'communication', (
    SELECT json_group_array(json_object('gpu', gpu, 'total_ns', dur, 'overlapped_ns', overlapped_dur)) FROM gpufetto_communication
  ),
  'gpus', (
    SELECT json_group_array(json_object('gpu', gpu, 'span_ns', dur, 'idle_ns', idle_ns, 'idle', json(idle)))
    FROM lane
    WHERE stream IS NULL
  ),
  'streams', (
    SELECT json_group_array(json_object('gpu', gpu, 'pid', pid, 'stream', stream, 'span_ns', dur, 'idle_ns', idle_ns, 'idle', json(idle)))
    FROM (SELECT lane.*, pid FROM lane LEFT JOIN process USING (upid) WHERE stream IS NOT NULL ORDER BY dur - idle_ns DESC)
  ),
  'unnamed_gpu_slices', (SELECT count() FROM gpu_slice)
)) AS report;
