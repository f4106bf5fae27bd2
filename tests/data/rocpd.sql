-- A stand-in, not a real profile. Its tables follow version 3 of AMD's rocpd_tables.sql, less the
-- columns that we do not read, and its rows follow what rocprofv3's generateRocpd.cpp inserts.
CREATE TABLE rocpd_string_run (id INTEGER PRIMARY KEY, string TEXT);
INSERT INTO rocpd_string_run VALUES
(1, 'HIP_RUNTIME_API_EXT'), (2, 'MARKER_CORE_RANGE_API'), (3, 'KERNEL_DISPATCH'), (4, 'MEMORY_COPY'),
(5, 'RCCL_API'), (6, 'hipLaunchKernel'), (7, 'hipMemcpyAsync'), (8, 'hipDeviceSynchronize'),
(9, 'roctxThreadRangeA'), (10, 'roctxProcessRangeA'), (11, 'MEMORY_COPY_DEVICE_TO_HOST'),
(12, 'ncclAllReduce');
CREATE TABLE rocpd_info_node_run (id INTEGER PRIMARY KEY, hostname TEXT);
INSERT INTO rocpd_info_node_run VALUES (77, 'node-a');
CREATE TABLE rocpd_info_process_run (id INTEGER PRIMARY KEY, nid, pid, command TEXT);
INSERT INTO rocpd_info_process_run VALUES (100, 77, 100, '/usr/bin/python3 train.py');
CREATE TABLE rocpd_info_thread_run (id INTEGER PRIMARY KEY, nid, pid, tid, name TEXT);
INSERT INTO rocpd_info_thread_run VALUES (100, 77, 100, 100, NULL), (101, 77, 100, 101, 'loader');
CREATE TABLE rocpd_info_agent_run (
  id INTEGER PRIMARY KEY, type TEXT, absolute_index, type_index, name TEXT, product_name TEXT, extdata);
INSERT INTO rocpd_info_agent_run VALUES
(0, 'CPU', 0, 0, 'EPYC', 'EPYC', '{}'),
(2, 'GPU', 2, 0, 'gfx942', 'AMD Instinct MI300X', '{"domain": 0, "location_id": 1280}'),
(3, 'GPU', 3, 1, 'gfx942', 'AMD Instinct MI300X', '{"domain": 0, "location_id": 9728}');
CREATE TABLE rocpd_info_kernel_symbol_run (
  id INTEGER PRIMARY KEY, kernel_name TEXT, display_name TEXT, arch_vgpr_count);
INSERT INTO rocpd_info_kernel_symbol_run VALUES (5, '_Z4gemmv.kd', 'gemm()', 32), (6, 'add.kd', '', 8);
CREATE TABLE rocpd_track_run (id INTEGER PRIMARY KEY, nid, pid, tid, name_id);
INSERT INTO rocpd_track_run VALUES (1, 77, 100, 101, 2);
CREATE TABLE rocpd_event_run (
  id INTEGER PRIMARY KEY, category_id, stack_id, parent_stack_id, correlation_id, extdata);
INSERT INTO rocpd_event_run VALUES
(1, 2, 1, 0, 0, '{"message": "step"}'), (2, 1, 2, 1, 0, '{}'), (3, 1, 3, 1, 0, '{}'),
(4, 5, 4, 1, 0, '{}'), (5, 1, 5, 4, 0, '{}'), (6, 1, 6, 1, 0, '{}'),
(7, 2, 7, 0, 0, '{"message": "load"}'), (8, 2, 8, 0, 0, '{"message": "loaded"}'),
(9, 3, 2, 2, 0, '{}'), (10, 4, 3, 3, 0, '{}'), (11, 3, 5, 5, 0, '{}');
CREATE TABLE rocpd_region_run (id INTEGER PRIMARY KEY, nid, pid, tid, start, "end", name_id, event_id);
INSERT INTO rocpd_region_run VALUES
(1, 77, 100, 100, 5000001000, 5000090000, 9, 1),
(2, 77, 100, 100, 5000002000, 5000004000, 6, 2),
(3, 77, 100, 100, 5000005000, 5000007000, 7, 3),
(4, 77, 100, 100, 5000008000, 5000012000, 12, 4),
(5, 77, 100, 100, 5000009000, 5000011000, 6, 5),
(6, 77, 100, 100, 5000013000, 5000080000, 8, 6),
(7, 77, 100, 101, 5000003000, 5000050000, 10, 7);
CREATE TABLE rocpd_sample_run (id INTEGER PRIMARY KEY, track_id, timestamp, event_id);
INSERT INTO rocpd_sample_run VALUES (8, 1, 5000051000, 8);
CREATE TABLE rocpd_kernel_dispatch_run (
  id INTEGER PRIMARY KEY, nid, pid, tid, agent_id, kernel_id, dispatch_id, queue_id, stream_id,
  start, "end", group_segment_size, workgroup_size_x, workgroup_size_y, workgroup_size_z,
  grid_size_x, grid_size_y, grid_size_z, event_id);
INSERT INTO rocpd_kernel_dispatch_run VALUES
(1, 77, 100, 100, 2, 5, 1, 1, 0, 5000010000, 5000040000, 512, 256, 1, 1, 1024, 1, 1, 9),
(2, 77, 100, 100, 3, 6, 2, 2, 3, 5000020000, 5000025000, 0, 64, 1, 1, 64, 1, 1, 11);
CREATE TABLE rocpd_memory_copy_run (
  id INTEGER PRIMARY KEY, nid, pid, tid, start, "end", name_id, dst_agent_id, src_agent_id, size,
  stream_id, event_id);
INSERT INTO rocpd_memory_copy_run VALUES (1, 77, 100, 100, 5000041000, 5000043000, 11, 0, 2, 64, 0, 10);
CREATE VIEW rocpd_kernel_dispatch AS SELECT * FROM rocpd_kernel_dispatch_run;
