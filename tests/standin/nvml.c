/* A stand-in for NVML, with the GPUs of cuda_driver.c. As in the real one, each call holds one
 * lock, which a forked child inherits as it is. As measured with driver 580 on an H100, a first
 * initialization with NO_ATTACH hides every GPU from the process for good. */
#include <fcntl.h>
#include <nvml.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "sim.h"

/* The GPUs are the same for every process, so this is the file that SIM_NVML names. cuda.py mirrors
 * it. The second GPU draws twice the power, the third three times, and so on. */
static struct {
  uint64_t milliwatts, megahertz, reasons, tensor_percent, has_gpm, memory_status;
  uint64_t call_nanos, calls, users, early_samples, last_caller, sample_nanos;
} *machine;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int is_destroyed, has_started, gpus, users;

__attribute__((constructor)) static void load(void) {
  int file = open(getenv("SIM_NVML"), O_RDWR);
  machine = mmap(NULL, sizeof *machine, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
}

static void take_time(int calls) {
  uint64_t nanos = machine->call_nanos;
  if (nanos) sim_sleep_until(sim_clock(CLOCK_BOOTTIME) + calls * nanos);
}

static void destroy(void) { is_destroyed = 1, take_time(2); }

static nvmlReturn_t answer(nvmlReturn_t status) {
  pthread_mutex_lock(&lock);
  machine->last_caller = getpid();
  __atomic_add_fetch(&machine->calls, 1, __ATOMIC_SEQ_CST);
  take_time(1);
  if (is_destroyed) abort();
  pthread_mutex_unlock(&lock);
  return users ? status : NVML_ERROR_UNINITIALIZED;
}

static void add_users(int more) {
  __atomic_add_fetch(&users, more, __ATOMIC_SEQ_CST);
  __atomic_add_fetch(&machine->users, more, __ATOMIC_SEQ_CST);
}

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
  if (!has_started++) atexit(destroy), gpus = flags & NVML_INIT_FLAG_NO_ATTACH ? 0 : atoi(getenv("SIM_CARDS") ?: "2");
  return add_users(1), answer(0);
}

/* Driver 535's library calls nvmlInitWithFlags and some 30 other exports of its own through the loader. */
nvmlReturn_t nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
nvmlReturn_t nvmlShutdown(void) { return answer(0), add_users(-1), 0; }
nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) { return *count = gpus, answer(0); }

/* A card's handle is its bus. A MIG instance's is its id times 256, and it is on the second card. */
#define INSTANCE(device) ((uintptr_t)(device) >> 8)

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *id, nvmlDevice_t *device) {
  uintptr_t bus = 0;
  sscanf(id, "%*x:%lx", &bus);
  return *device = (nvmlDevice_t)bus, answer(bus >= 1 && (int)bus <= gpus && !getenv("SIM_NO_ADDRESSES") ? 0 : NVML_ERROR_NOT_FOUND);
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device) {
  uintptr_t handle = 0;
  if (strlen(uuid) == 40 && !strncmp(uuid, "GPU-a", 5)) handle = 1 + uuid[5] - '0';
  if (strlen(uuid) == 40 && !strncmp(uuid, "MIG-b", 5)) handle = (uuid[5] - '0') << 8;
  return *device = (nvmlDevice_t)handle, answer(gpus && handle ? 0 : NVML_ERROR_NOT_FOUND);
}

/* As nvml.h says at each of them, only an instance's handle gives that instance's memory and processes, and
 * nvmlGpmMigSampleGet takes the card's handle. Instance N has N GiB in use. */
nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t device, unsigned *id) { return *id = INSTANCE(device), answer(0); }
nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t, nvmlDevice_t *card) { return *card = (nvmlDevice_t)2, answer(0); }

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int, nvmlFieldValue_t *field) {
  field->nvmlReturn = field->fieldId == NVML_FI_DEV_POWER_INSTANT ? 0 : NVML_ERROR_NOT_SUPPORTED;
  field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
  field->value.uiVal = machine->milliwatts * (uintptr_t)device;
  return answer(0);
}

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t, nvmlClockType_t type, unsigned *megahertz) {
  return *megahertz = type == NVML_CLOCK_MEM ? 2619 : machine->megahertz, answer(0);
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t, nvmlTemperatureSensors_t, unsigned *celsius) { return *celsius = 61, answer(0); }
nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
  return memory->used = (INSTANCE(device) ?: 5) << 30, answer(machine->memory_status);
}
/* With no room for the list, it gives only the count. */
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t, unsigned *count, nvmlProcessInfo_t *) {
  return *count = atoi(getenv("SIM_PROCESSES") ?: "1"), answer(NVML_ERROR_INSUFFICIENT_SIZE);
}
nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t, nvmlUtilization_t *rates) { return rates->gpu = 97, answer(0); }
nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t, unsigned long long *reasons) { return *reasons = machine->reasons, answer(0); }
nvmlReturn_t nvmlGpmQueryDeviceSupport(nvmlDevice_t, nvmlGpmSupport_t *support) { return support->isSupportedDevice = machine->has_gpm, answer(0); }

/* A sample is its time, its card's bus and its instance's id. */
nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *sample) { return *sample = calloc(3, 8), 0; }
nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t sample) { return free(sample), 0; }

/* As measured with driver 580 on an H200, two threads that sample one GPU at once crash. */
nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t device, nvmlGpmSample_t sample) {
  static int is_sampling[9];
  if (__atomic_exchange_n(&is_sampling[(uintptr_t)device], 1, __ATOMIC_SEQ_CST)) raise(SIGSEGV);
  *(uint64_t *)sample = sim_clock(CLOCK_BOOTTIME), ((uint64_t *)sample)[1] = (uintptr_t)device;
  sim_sleep_until(*(uint64_t *)sample + machine->sample_nanos);
  __atomic_store_n(&is_sampling[(uintptr_t)device], 0, __ATOMIC_SEQ_CST);
  return answer(0);
}

nvmlReturn_t nvmlGpmMigSampleGet(nvmlDevice_t card, unsigned instance, nvmlGpmSample_t sample) {
  return ((uint64_t *)sample)[2] = instance, INSTANCE(card) ? NVML_ERROR_INVALID_ARGUMENT : nvmlGpmSampleGet(card, sample);
}

/* The rates are in MiB/s, as nvmlGpmMetricId_t says. */
nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *request) {
  uint64_t bus = ((uint64_t *)request->sample2)[1], instance = ((uint64_t *)request->sample2)[2];
  machine->early_samples += *(uint64_t *)request->sample2 - *(uint64_t *)request->sample1 <= 100000000;
  double values[NVML_GPM_METRIC_MAX] = {
      [NVML_GPM_METRIC_SM_UTIL] = instance ?: 90, [NVML_GPM_METRIC_ANY_TENSOR_UTIL] = machine->tensor_percent,
      [NVML_GPM_METRIC_DRAM_BW_UTIL] = 30,   [NVML_GPM_METRIC_PCIE_TX_PER_SEC] = 2,
      [NVML_GPM_METRIC_PCIE_RX_PER_SEC] = 8,
      [NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC] = 1024 * bus, [NVML_GPM_METRIC_NVLINK_TOTAL_RX_PER_SEC] = 512 * bus,
  };
  for (unsigned i = 0; i < request->numMetrics; i++) request->metrics[i].value = values[request->metrics[i].metricId];
  return answer(0);
}

/* PyTorch's allocator looks these up before it reports a failure, and calls only the first. */
#undef nvmlDeviceGetComputeRunningProcesses
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t, unsigned *count, nvmlProcessInfo_v1_t *) { return *count = 0, answer(0); }
nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t, unsigned, nvmlIntNvLinkDeviceType_t *) { abort(); }
nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t, unsigned, nvmlPciInfo_t *) { abort(); }
nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *) { abort(); }
