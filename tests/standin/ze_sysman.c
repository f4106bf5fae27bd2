/* The system management of ze_driver.c's GPU. Each kind of part has two handles, 1 and 2. The first
 * is not the one that stands for the GPU as a whole. The first power domain is that of tile 1, and there is a
 * memory module on each tile. */
#include <level_zero/zes_ddi.h>

#define IS_FIRST(part) ((uintptr_t)(part) == 1)

static uint64_t microseconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000ull + time.tv_nsec / 1000;
}

static ze_result_t get_parts(void *, uint32_t *count, uintptr_t *out) {
  for (uint32_t i = 0; out && i < *count && i < 2; i++) out[i] = i + 1;
  return *count = 2, 0;
}

static ze_result_t get_address(void *, zes_pci_properties_t *out) { return out->address = (zes_pci_address_t){0, 3, 0, 0}, 0; }
static ze_result_t get_power(void *part, zes_power_properties_t *out) { return out->onSubdevice = out->subdeviceId = IS_FIRST(part), 0; }
static ze_result_t get_module(void *part, zes_mem_properties_t *out) { return out->onSubdevice = 1, out->subdeviceId = !IS_FIRST(part), 0; }
static ze_result_t get_engine(void *part, zes_engine_properties_t *out) { return out->type = IS_FIRST(part) ? ZES_ENGINE_GROUP_COPY_ALL : ZES_ENGINE_GROUP_ALL, 0; }
static ze_result_t get_clock(void *part, zes_freq_properties_t *out) { return out->type = IS_FIRST(part) ? ZES_FREQ_DOMAIN_MEMORY : ZES_FREQ_DOMAIN_GPU, 0; }
static ze_result_t get_sensor(void *part, zes_temp_properties_t *out) { return out->type = IS_FIRST(part) ? ZES_TEMP_SENSORS_MEMORY : ZES_TEMP_SENSORS_GPU, 0; }
static ze_result_t get_temperature(void *, double *) { return ZE_RESULT_ERROR_INSUFFICIENT_PERMISSIONS; }
static ze_result_t get_memory(void *, zes_mem_state_t *out) { return out->size = 64ull << 30, out->free = 61ull << 30, 0; }

static ze_result_t get_energy(void *part, zes_power_energy_counter_t *out) {
  return out->timestamp = microseconds(), out->energy = out->timestamp * (IS_FIRST(part) ? 100 : 250), 0;
}

static ze_result_t get_activity(void *part, zes_engine_stats_t *out) {
  return out->timestamp = microseconds(), out->activeTime = IS_FIRST(part) ? 0 : out->timestamp / 2, 0;
}

static ze_result_t get_clock_state(void *part, zes_freq_state_t *out) {
  if (out->stype != ZES_STRUCTURE_TYPE_FREQ_STATE) return ZE_RESULT_ERROR_INVALID_ARGUMENT;
  return out->actual = IS_FIRST(part) ? 3200 : 1600, out->throttleReasons = ZES_FREQ_THROTTLE_REASON_FLAG_THERMAL_LIMIT, 0;
}

#define SYSMAN_TABLE(Name, name, ...) \
  ze_result_t zesGet##Name##ProcAddrTable(ze_api_version_t, zes_##name##_dditable_t *table) { return __VA_ARGS__, 0; }

SYSMAN_TABLE(Global, global, SET(Init, ok))
SYSMAN_TABLE(Driver, driver, SET(Get, get_drivers))
SYSMAN_TABLE(Device, device, SET(Get, get_devices), SET(PciGetProperties, get_address), SET(EnumPowerDomains, get_parts),
             SET(EnumEngineGroups, get_parts), SET(EnumFrequencyDomains, get_parts), SET(EnumTemperatureSensors, get_parts),
             SET(EnumMemoryModules, get_parts))
SYSMAN_TABLE(Power, power, SET(GetProperties, get_power), SET(GetEnergyCounter, get_energy))
SYSMAN_TABLE(Engine, engine, SET(GetProperties, get_engine), SET(GetActivity, get_activity))
SYSMAN_TABLE(Frequency, frequency, SET(GetProperties, get_clock), SET(GetState, get_clock_state))
SYSMAN_TABLE(Temperature, temperature, SET(GetProperties, get_sensor), SET(GetState, get_temperature))
SYSMAN_TABLE(Memory, memory, SET(GetProperties, get_module), SET(GetState, get_memory))
