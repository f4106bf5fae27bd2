/* A site's own profiler plugin for NCCL, which counts the communicators that it is told of. */
int communicators;
static int init(void) { return communicators++, 0; }
static int nothing(void) { return 0; }
const void *ncclProfiler_v5[] = {"site", init, nothing, nothing, nothing, nothing};
