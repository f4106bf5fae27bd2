/* An ordinary Level Zero program. It does one round of work, and another for each line of input. */
#include <level_zero/ze_api.h>
#include <stdio.h>

int main(void) {
  ze_driver_handle_t driver;
  ze_device_handle_t device;
  ze_context_handle_t context;
  ze_command_list_handle_t list;
  ze_module_handle_t module;
  ze_kernel_handle_t kernel;
  ze_event_pool_handle_t pool;
  ze_event_handle_t event;
  uint32_t count = 1;
  void *memory;
  char host[256] = {0};

  if (zeInit(ZE_INIT_FLAG_GPU_ONLY)) return puts("no GPU"), 7;
  zeDriverGet(&count, &driver);
  zeDeviceGet(driver, &count, &device);
  zeContextCreate(driver, &(ze_context_desc_t){.stype = ZE_STRUCTURE_TYPE_CONTEXT_DESC}, &context);
  zeCommandListCreateImmediate(context, device, &(ze_command_queue_desc_t){.stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC}, &list);
  zeModuleCreate(context, device, &(ze_module_desc_t){.stype = ZE_STRUCTURE_TYPE_MODULE_DESC}, &module, NULL);
  zeKernelCreate(module, &(ze_kernel_desc_t){.stype = ZE_STRUCTURE_TYPE_KERNEL_DESC, .pKernelName = "gemm"}, &kernel);
  zeEventPoolCreate(context, &(ze_event_pool_desc_t){.flags = ZE_EVENT_POOL_FLAG_KERNEL_TIMESTAMP, .count = 1}, 1, &device, &pool);
  zeEventCreate(pool, &(ze_event_desc_t){.stype = ZE_STRUCTURE_TYPE_EVENT_DESC}, &event);
  zeMemAllocDevice(context, &(ze_device_mem_alloc_desc_t){0}, sizeof host, 1, device, &memory);

  do {
    zeCommandListAppendMemoryFill(list, memory, host, 1, 128, NULL, 0, NULL);
    zeCommandListAppendMemoryCopy(list, memory, host, sizeof host, NULL, 0, NULL);
    zeCommandListAppendBarrier(list, NULL, 0, NULL);
    zeCommandListAppendLaunchKernel(list, kernel, &(ze_group_count_t){4, 1, 1}, event, 0, NULL);
    zeEventHostSynchronize(event, UINT64_MAX);
    zeCommandListHostSynchronize(list, UINT64_MAX);
    zeEventHostReset(event);
    puts("ready"), fflush(stdout);
  } while (getchar() == '\n');
  return 0;
}
