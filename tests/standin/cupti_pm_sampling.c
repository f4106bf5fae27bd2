/* The GPU's side of CUPTI's PM sampling, which is linked into the stand-in for CUPTI. The calls that choose metrics need
 * no GPU, so they go to the real library. The rest follows cupti_pmsampling.h, and what was measured with CUPTI 13.0 on an
 * H200: a second process is refused with HARDWARE_BUSY, and a decode drops all that does not fit in the image.
 *
 *   SIM_PM_LOG      a file that gets a line for each decode, with the numbers of samples given and dropped
 *   SIM_PM_WORK     a file with a `struct kernel_run` for each kernel that was launched, in order of time. The program locks
 *                   it from a launch until the kernel is in it, so no sample misses a kernel that has started.
 *   SIM_PM_CHIP     the chip's name
 *   SIM_PM_REFUSAL  the error with which the driver refuses its counters
 *   SIM_PM_OVERFLOW the number of the decode at which the GPU's buffer has overflowed */
#include <cupti_pmsampling.h>
#include <cupti_profiler_host.h>
#include <cupti_profiler_target.h>
#include <cupti_target.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/param.h>
#include <unistd.h>

#include "sim.h"

#define CHECK_SIZE(type) if (p->structSize != type##_STRUCT_SIZE) return CUPTI_ERROR_INVALID_PARAMETER
#define REAL(name) ((typeof(name) *)dlsym(dlopen(SIM_REAL_CUPTI, RTLD_NOW | RTLD_LOCAL), #name))
#define FORWARD(name, type) CUptiResult name(type *p) { return REAL(name)(p); }

struct CUpti_PmSampling_Object {
  int log, is_started, has_overflowed;
  uint64_t interval, taken_until;
};
/* A real image has the counters. This one has only the times, from which the values follow. */
struct image { uint64_t capacity, count, start, interval; };

/* These are the contents of SIM_PM_WORK as of the latest decode. */
static struct kernel_run { uint64_t start, end; double tensor, dram, issue; } runs[1 << 14];
static size_t run_count;

static int setting(const char *name) { return atoi(getenv(name) ?: "0"); }
static const char *chip(void) { return getenv("SIM_PM_CHIP") ?: "GH100"; }
static uint64_t now(void) { return sim_clock(CLOCK_BOOTTIME); }

/* Samples are stamped with the wall clock. The quickest of some readings tells how far ahead that is. */
static uint64_t wall_lead(void) {
  static uint64_t lead, quickest = UINT64_MAX, readings;
  for (; readings < 100; readings++) {
    uint64_t before = now(), wall = sim_clock(CLOCK_REALTIME), took = now() - before;
    if (took < quickest) quickest = took, lead = wall - before - took / 2;
  }
  return lead;
}

static CUptiResult reserve(int *log) {
  if (setting("SIM_PM_REFUSAL")) return setting("SIM_PM_REFUSAL");
  *log = open(getenv("SIM_PM_LOG"), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  return flock(*log, LOCK_EX | LOCK_NB) ? close(*log), CUPTI_ERROR_HARDWARE_BUSY : 0;
}

CUptiResult cuptiProfilerInitialize(CUpti_Profiler_Initialize_Params *p) { CHECK_SIZE(CUpti_Profiler_Initialize_Params); return 0; }
CUptiResult cuptiDeviceGetChipName(CUpti_Device_GetChipName_Params *p) { CHECK_SIZE(CUpti_Device_GetChipName_Params); return p->pChipName = chip(), 0; }

CUptiResult cuptiPmSamplingGetCounterAvailability(CUpti_PmSampling_GetCounterAvailability_Params *p) {
  CHECK_SIZE(CUpti_PmSampling_GetCounterAvailability_Params);
  int log;
  return p->counterAvailabilityImageSize = 1, reserve(&log) ?: (close(log), CUPTI_SUCCESS);
}

/* With no image of availability, the real library assumes that the chip has all its counters. */
CUptiResult cuptiProfilerHostInitialize(CUpti_Profiler_Host_Initialize_Params *p) {
  return p->pCounterAvailabilityImage = NULL, REAL(cuptiProfilerHostInitialize)(p);
}
FORWARD(cuptiProfilerHostDeinitialize, CUpti_Profiler_Host_Deinitialize_Params)
FORWARD(cuptiProfilerHostConfigAddMetrics, CUpti_Profiler_Host_ConfigAddMetrics_Params)
FORWARD(cuptiProfilerHostGetConfigImageSize, CUpti_Profiler_Host_GetConfigImageSize_Params)
FORWARD(cuptiProfilerHostGetConfigImage, CUpti_Profiler_Host_GetConfigImage_Params)
FORWARD(cuptiProfilerHostGetNumOfPasses, CUpti_Profiler_Host_GetNumOfPasses_Params)

CUptiResult cuptiPmSamplingEnable(CUpti_PmSampling_Enable_Params *p) {
  CHECK_SIZE(CUpti_PmSampling_Enable_Params);
  p->pPmSamplingObject = calloc(1, sizeof *p->pPmSamplingObject);
  return reserve(&p->pPmSamplingObject->log);
}

CUptiResult cuptiPmSamplingDisable(CUpti_PmSampling_Disable_Params *p) {
  CHECK_SIZE(CUpti_PmSampling_Disable_Params);
  return close(p->pPmSamplingObject->log), free(p->pPmSamplingObject), 0;
}

CUptiResult cuptiPmSamplingSetConfig(CUpti_PmSampling_SetConfig_Params *p) {
  CHECK_SIZE(CUpti_PmSampling_SetConfig_Params);
  CUpti_Profiler_Host_GetNumOfPasses_Params passes = {
      CUpti_Profiler_Host_GetNumOfPasses_Params_STRUCT_SIZE, NULL, p->configSize, (uint8_t *)p->pConfig, 0};
  int counts_cycles = p->triggerMode == CUPTI_PM_SAMPLING_TRIGGER_MODE_GPU_SYSCLK_INTERVAL;
  int has_only_cycles = !strncmp(chip(), "TU", 2) || !strcmp(chip(), "GA100");
  if (cuptiProfilerHostGetNumOfPasses(&passes) || passes.numOfPasses != 1 || (has_only_cycles && !counts_cycles)) return CUPTI_ERROR_NOT_SUPPORTED;
  /* The system clock runs at 1 GHz here. */
  return p->pPmSamplingObject->interval = p->samplingInterval, 0;
}

CUptiResult cuptiPmSamplingGetCounterDataSize(CUpti_PmSampling_GetCounterDataSize_Params *p) {
  CHECK_SIZE(CUpti_PmSampling_GetCounterDataSize_Params);
  return p->counterDataSize = sizeof(struct image) + p->maxSamples, 0;
}

CUptiResult cuptiPmSamplingCounterDataImageInitialize(CUpti_PmSampling_CounterDataImage_Initialize_Params *p) {
  CHECK_SIZE(CUpti_PmSampling_CounterDataImage_Initialize_Params);
  return *(struct image *)p->pCounterData = (struct image){.capacity = p->counterDataSize - sizeof(struct image)}, 0;
}

CUptiResult cuptiPmSamplingStart(CUpti_PmSampling_Start_Params *p) {
  CHECK_SIZE(CUpti_PmSampling_Start_Params);
  /* PyTorch has seen a sampler crash that was started again. */
  if (p->pPmSamplingObject->is_started++) abort();
  return p->pPmSamplingObject->taken_until = now(), 0;
}

CUptiResult cuptiPmSamplingStop(CUpti_PmSampling_Stop_Params *p) { CHECK_SIZE(CUpti_PmSampling_Stop_Params); return 0; }

/* Reads SIM_PM_WORK, and returns the time until which it is complete. */
static uint64_t read_runs(void) {
  FILE *file = fopen(getenv("SIM_PM_WORK"), "re");
  flock(fileno(file), LOCK_SH);
  uint64_t complete_until = now();
  run_count = fread(runs, sizeof *runs, sizeof runs / sizeof *runs, file);
  if (!feof(file)) abort();
  return fclose(file), complete_until;
}

CUptiResult cuptiPmSamplingDecodeData(CUpti_PmSampling_DecodeData_Params *p) {
  CHECK_SIZE(CUpti_PmSampling_DecodeData_Params);
  static int decodes;
  CUpti_PmSampling_Object *sampler = p->pPmSamplingObject;
  /* As XLA's sampler says, only a new session ends an overflow. */
  sampler->has_overflowed |= ++decodes == setting("SIM_PM_OVERFLOW");
  if (sampler->has_overflowed) return p->overflow = 1, CUPTI_ERROR_OUT_OF_MEMORY;
  struct image *image = (struct image *)p->pCounterDataImage;
  uint64_t due = (read_runs() - sampler->taken_until) / sampler->interval;
  *image = (struct image){image->capacity, due < image->capacity ? due : image->capacity, sampler->taken_until, sampler->interval};
  sampler->taken_until += due * sampler->interval;
  p->decodeStopReason = due > image->count ? CUPTI_PM_SAMPLING_DECODE_STOP_REASON_COUNTER_DATA_FULL : CUPTI_PM_SAMPLING_DECODE_STOP_REASON_END_OF_RECORDS;
  return dprintf(sampler->log, "%lu %lu\n", image->count, due - image->count), 0;
}

CUptiResult cuptiPmSamplingGetCounterDataInfo(CUpti_PmSampling_GetCounterDataInfo_Params *p) {
  CHECK_SIZE(CUpti_PmSampling_GetCounterDataInfo_Params);
  const struct image *image = (const struct image *)p->pCounterDataImage;
  p->numTotalSamples = image->capacity;
  return p->numPopulatedSamples = p->numCompletedSamples = image->count, 0;
}

CUptiResult cuptiPmSamplingCounterDataGetSampleInfo(CUpti_PmSampling_CounterData_GetSampleInfo_Params *p) {
  CHECK_SIZE(CUpti_PmSampling_CounterData_GetSampleInfo_Params);
  const struct image *image = (const struct image *)p->pCounterDataImage;
  p->startTimestamp = wall_lead() + image->start + p->sampleIndex * image->interval;
  return p->endTimestamp = p->startTimestamp + image->interval, 0;
}

static double value_of(const struct kernel_run *run, const char *metric) {
  double busy = run->issue > 0;
  return strstr(metric, "tensor") ? run->tensor : strstr(metric, "dram") ? run->dram : strstr(metric, "inst_executed") ? run->issue
         : strstr(metric, "warps") ? 25 * busy : 100 * busy;
}

CUptiResult cuptiProfilerHostEvaluateToGpuValues(CUpti_Profiler_Host_EvaluateToGpuValues_Params *p) {
  CHECK_SIZE(CUpti_Profiler_Host_EvaluateToGpuValues_Params);
  const struct image *image = (const struct image *)p->pCounterDataImage;
  uint64_t start = image->start + p->rangeIndex * image->interval, end = start + image->interval;
  memset(p->pMetricValues, 0, p->numMetrics * sizeof *p->pMetricValues);
  for (const struct kernel_run *run = runs; run < runs + run_count && run->start < end; run++) {
    if (run->end <= start) continue;
    double share = (double)(MIN(run->end, end) - MAX(run->start, start)) / image->interval;
    for (size_t index = 0; index < p->numMetrics; index++) p->pMetricValues[index] += share * value_of(run, p->ppMetricNames[index]);
  }
  return 0;
}
