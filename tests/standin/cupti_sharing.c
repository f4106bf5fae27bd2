/* The end of cupti.c from CUPTI 13.3 on: the calls for each subscriber, and records with chosen fields.
 * Only one subscriber gets records; others are a number in sim_state.
 *
 * As measured with 13.3 and 13.5 on an H100: fields lie in the order of choosing, each aligned to
 * its size, and ids are 64 bits wide. Unsubscribing switches records off. The older calls are
 * refused meanwhile, and these after the older ones until a finalize. */

#define FIELD(id, member) [id] = {offsetof(RECORD, member), sizeof(((RECORD *)0)->member)}
#define WIDE(id, member) [id] = {offsetof(RECORD, member), sizeof(((RECORD *)0)->member), 8}
#define WORK(of)                                                                                             \
  FIELD(of##_FIELD_START, start), FIELD(of##_FIELD_END, end), FIELD(of##_FIELD_DEVICE_ID, deviceId),         \
  FIELD(of##_FIELD_CONTEXT_ID, contextId), FIELD(of##_FIELD_STREAM_ID, streamId),                            \
  WIDE(of##_FIELD_CORRELATION_ID, correlationId), FIELD(of##_FIELD_GRAPH_ID, graphId), FIELD(of##_FIELD_KIND, kind)
#define NODE(of)                                                                                             \
  WORK(of), FIELD(of##_FIELD_GRAPH_NODE_ID, graphNodeId), FIELD(of##_FIELD_CHANNEL_ID, channelID),           \
  FIELD(of##_FIELD_CHANNEL_TYPE, channelType)
#define COPY(of)                                                                                             \
  NODE(of), FIELD(of##_FIELD_BYTES, bytes), FIELD(of##_FIELD_COPY_KIND, copyKind),                           \
  FIELD(of##_FIELD_SRC_KIND, srcKind), FIELD(of##_FIELD_DST_KIND, dstKind)

/* Where each field is in a whole record. Choosing one that is not listed fails. */
static const struct { size_t offset, size, widened; } fields[64][64] = {
#define RECORD Kernel
    [KIND(CONCURRENT_KERNEL)] = {NODE(KERNEL), FIELD(KERNEL_FIELD_NAME, name),
        FIELD(KERNEL_FIELD_GRID_X, gridX), FIELD(KERNEL_FIELD_GRID_Y, gridY), FIELD(KERNEL_FIELD_GRID_Z, gridZ),
        FIELD(KERNEL_FIELD_BLOCK_X, blockX), FIELD(KERNEL_FIELD_BLOCK_Y, blockY), FIELD(KERNEL_FIELD_BLOCK_Z, blockZ),
        FIELD(KERNEL_FIELD_STATIC_SHARED_MEMORY, staticSharedMemory), FIELD(KERNEL_FIELD_DYNAMIC_SHARED_MEMORY, dynamicSharedMemory),
        FIELD(KERNEL_FIELD_SHARED_MEMORY_EXECUTED, sharedMemoryExecuted), FIELD(KERNEL_FIELD_REGISTERS_PER_THREAD, registersPerThread)},
#undef RECORD
#define RECORD CUpti_ActivityMemcpy6
    [KIND(MEMCPY)] = {COPY(MEMCPY)},
#undef RECORD
#define RECORD CUpti_ActivityMemcpyPtoP4
    [KIND(MEMCPY2)] = {COPY(MEMCPY2), FIELD(MEMCPY2_FIELD_SRC_DEVICE_ID, srcDeviceId), FIELD(MEMCPY2_FIELD_DST_DEVICE_ID, dstDeviceId)},
#undef RECORD
#define RECORD CUpti_ActivityMemset4
    [KIND(MEMSET)] = {NODE(MEMSET), FIELD(MEMSET_FIELD_BYTES, bytes), FIELD(MEMSET_FIELD_VALUE, value),
        FIELD(MEMSET_FIELD_MEMORY_KIND, memoryKind)},
#undef RECORD
#define RECORD CUpti_ActivityGraphTrace2
    [KIND(GRAPH_TRACE)] = {WORK(GRAPH_TRACE), FIELD(GRAPH_TRACE_FIELD_END_DEVICE_ID, endDeviceId),
        FIELD(GRAPH_TRACE_FIELD_END_CONTEXT_ID, endContextId)},
#undef RECORD
#define RECORD CUpti_ActivityOverhead3
    [KIND(OVERHEAD)] = {FIELD(OVERHEAD_FIELD_KIND, kind), FIELD(OVERHEAD_FIELD_OVERHEAD_KIND, overheadKind),
        FIELD(OVERHEAD_FIELD_START, start), FIELD(OVERHEAD_FIELD_END, end)},
#undef RECORD
#define RECORD CUpti_ActivityMemory4
    [KIND(MEMORY2)] = {FIELD(MEMORY_FIELD_KIND, kind), FIELD(MEMORY_FIELD_OPERATION_TYPE, memoryOperationType),
        FIELD(MEMORY_FIELD_MEMORY_KIND, memoryKind), FIELD(MEMORY_FIELD_BYTES, bytes), FIELD(MEMORY_FIELD_TIMESTAMP, timestamp),
        FIELD(MEMORY_FIELD_DEVICE_ID, deviceId), FIELD(MEMORY_FIELD_ADDRESS, address), FIELD(MEMORY_FIELD_CORRELATION_ID, correlationId)},
#undef RECORD
#define RECORD CUpti_ActivitySynchronization2
    [KIND(SYNCHRONIZATION)] = {FIELD(SYNCHRONIZATION_FIELD_KIND, kind), FIELD(SYNCHRONIZATION_FIELD_TYPE, type),
        WIDE(SYNCHRONIZATION_FIELD_CORRELATION_ID, correlationId), FIELD(SYNCHRONIZATION_FIELD_CONTEXT_ID, contextId),
        FIELD(SYNCHRONIZATION_FIELD_STREAM_ID, streamId), FIELD(SYNCHRONIZATION_FIELD_CUDA_EVENT_ID, cudaEventId)},
#undef RECORD
#define RECORD CUpti_ActivityCudaEvent2
    [KIND(CUDA_EVENT)] = {FIELD(CUDA_EVENT_FIELD_KIND, kind), WIDE(CUDA_EVENT_FIELD_CORRELATION_ID, correlationId),
        FIELD(CUDA_EVENT_FIELD_STREAM_ID, streamId), WIDE(CUDA_EVENT_FIELD_EVENT_ID, eventId),
        FIELD(CUDA_EVENT_FIELD_DEVICE_ID, deviceId), FIELD(CUDA_EVENT_FIELD_DEVICE_TIMESTAMP, deviceTimestamp)},
};

static CUpti_ActivityFieldLayoutEntry entries[64][64];
static CUpti_ActivityRecordLayout layouts[64], *layouts_by_kind[64];
static CUpti_BuffersCallbackRequestFunc_v2 shared_request;
static CUpti_BuffersCallbackCompleteFunc_v2 shared_complete;
static int has_chosen_fields;

static void request_for_subscriber(uint8_t **data, size_t *size, size_t *max_records) {
  shared_request(data, size, max_records, &(CUpti_BufferCallbackRequestInfo){sizeof(CUpti_BufferCallbackRequestInfo)});
}

/* Shrinks the buffer's whole records to their chosen fields. */
static void complete_for_subscriber(CUcontext context, uint32_t stream, uint8_t *data, size_t size, size_t used) {
  (void)context, (void)stream;
  size_t kept = 0;
  for (size_t at = 0; at < used;) {
    uint32_t kind = *(uint32_t *)(data + at);
    uint8_t record[256] = {0};
    for (CUpti_ActivityFieldLayoutEntry *entry = entries[kind]; entry < entries[kind] + layouts[kind].numFields; entry++)
      memcpy(record + entry->offset, data + at + fields[kind][entry->fieldId].offset, fields[kind][entry->fieldId].size);
    memcpy(data + kept, record, layouts[kind].recordSize);
    at += size_of(kind), kept += layouts[kind].recordSize;
  }
  CUpti_BufferCallbackCompleteInfo info = {sizeof info, .ppRecordLayouts = layouts_by_kind, .numRecordLayouts = 60};
  shared_complete(data, size, kept, &info);
}

#define SUBSCRIBER_ONLY MAY_FAIL; if (!is_shared || !handle) return CUPTI_ERROR_INVALID_PARAMETER

CUptiResult cuptiSubscribe_v2(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback, void *data, CUpti_SubscriberParams *wishes) {
  MAY_FAIL;
  (void)data;
  if (wishes->structSize != CUpti_SubscriberParams_STRUCT_SIZE) return CUPTI_ERROR_INVALID_PARAMETER;
  if (sim_state.subscribed || (wishes->allowMultipleSubscribers ? has_had_sole_client && version >= 130500 : sim_state.other_subscribers))
    return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  attach();
  *handle = (CUpti_SubscriberHandle)&sim_state, tool_clock = NULL, has_chosen_fields = 0;
  return subscriber = callback, sim_state.subscribed = is_shared = 1, 0;
}

CUptiResult cuptiEnableAllDomains(uint32_t on, CUpti_SubscriberHandle handle) {
  SUBSCRIBER_ONLY;
  return memset(enabled, on, sizeof enabled), 0;
}

CUptiResult cuptiActivitySetAttribute_v2(CUpti_SubscriberHandle handle, CUpti_ActivityAttribute attribute, size_t *size, void *value) {
  SUBSCRIBER_ONLY;
  if (*size != (attribute == CUPTI_ACTIVITY_ATTR_TIMESTAMP_CALLBACK ? sizeof tool_clock : 1)) return CUPTI_ERROR_INVALID_PARAMETER;
  switch (attribute) {
    case CUPTI_ACTIVITY_ATTR_USER_DEFINED_RECORDS:
      /* The header has it set before any kind is on. */
      if (sim_state.kinds) return CUPTI_ERROR_INVALID_OPERATION;
      return has_chosen_fields = *(uint8_t *)value, 0;
    case CUPTI_ACTIVITY_ATTR_ENABLE_CUDA_EVENT_DEVICE_TIMESTAMPS: return event_timestamps = *(uint8_t *)value, 0;
    case CUPTI_ACTIVITY_ATTR_ENABLE_MULTI_SUBSCRIBER_GRAPH_TRACE:
      if (sim_state.other_subscribers || has_whole_graphs) return CUPTI_ERROR_INVALID_OPERATION;
      return has_whole_graphs = *(uint8_t *)value, 0;
    case CUPTI_ACTIVITY_ATTR_TIMESTAMP_CALLBACK:
      if (sim_state.other_subscribers) return CUPTI_ERROR_NOT_COMPATIBLE;
      return set_clock(version < 130400 ? NULL : *(CUpti_TimestampCallbackFunc *)value), 0;
    default: return CUPTI_ERROR_INVALID_PARAMETER;
  }
}

CUptiResult cuptiActivityGetAttribute_v2(CUpti_SubscriberHandle handle, CUpti_ActivityAttribute attribute, size_t *size, void *value) {
  SUBSCRIBER_ONLY;
  if (attribute != CUPTI_ACTIVITY_ATTR_ENABLE_MULTI_SUBSCRIBER_GRAPH_TRACE || *size != 1) return CUPTI_ERROR_INVALID_PARAMETER;
  return *(uint8_t *)value = has_whole_graphs, 0;
}

CUptiResult cuptiActivityRegisterCallbacks_v2(CUpti_SubscriberHandle handle, CUpti_BuffersCallbackRequestFunc_v2 on_request,
                                              CUpti_BuffersCallbackCompleteFunc_v2 on_complete) {
  SUBSCRIBER_ONLY;
  pthread_mutex_lock(&lock);
  shared_request = on_request, shared_complete = on_complete;
  request = request_for_subscriber, complete = complete_for_subscriber;
  return pthread_mutex_unlock(&lock);
}

CUptiResult cuptiActivityEnable_v2(CUpti_SubscriberHandle handle, CUpti_ActivityKind kind, CUpti_ActivityConfig *config) {
  SUBSCRIBER_ONLY;
  if (has_had_sole_client) return CUPTI_ERROR_NOT_COMPATIBLE;
  if (kind == KIND(GRAPH_TRACE) && !has_whole_graphs) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  CUpti_ActivityFieldSelection *chosen = &config->fieldSelection;
  if (!has_chosen_fields || chosen->structSize != sizeof *chosen || chosen->pFieldIds[0]) return CUPTI_ERROR_INVALID_PARAMETER;
  size_t end = 0;
  for (size_t index = 0; index < chosen->numFields; index++) {
    int id = chosen->pFieldIds[index];
    size_t size = fields[kind][id].widened ?: fields[kind][id].size;
    if (!size) return CUPTI_ERROR_INVALID_PARAMETER;
    entries[kind][index] = (CUpti_ActivityFieldLayoutEntry){sizeof **entries, id, (end + size - 1) / size * size, size, size};
    end = entries[kind][index].offset + size;
  }
  layouts[kind] = (CUpti_ActivityRecordLayout){0, entries[kind], chosen->numFields, (end + 7) / 8 * 8};
  layouts_by_kind[kind] = &layouts[kind];
  sim_state.chosen_kernel_bytes = layouts[KIND(CONCURRENT_KERNEL)].recordSize;
  return switch_kind(kind, 1);
}

CUptiResult cuptiActivityDisable_v2(CUpti_SubscriberHandle handle, CUpti_ActivityKind kind, CUpti_ActivityConfig *config) {
  SUBSCRIBER_ONLY;
  return (void)config, switch_kind(kind, 0);
}

CUptiResult cuptiActivityGetNextRecord_v2(CUpti_SubscriberHandle handle, uint8_t *data, size_t used, CUpti_Activity **record) {
  SUBSCRIBER_ONLY;
  uint8_t *next = *record ? (uint8_t *)*record + layouts[(*record)->kind].recordSize : data;
  return next >= data + used ? CUPTI_ERROR_MAX_LIMIT_REACHED : (*record = (CUpti_Activity *)next, 0);
}

CUptiResult cuptiActivityGetNumDroppedRecords_v2(CUpti_SubscriberHandle handle, CUcontext context, uint32_t stream, size_t *count) {
  SUBSCRIBER_ONLY;
  return (void)context, (void)stream, take_dropped(count);
}

/* Another tool finalizes, which ends every subscription. */
void sim_other_tool_finalizes(void) {
  cuptiUnsubscribe((CUpti_SubscriberHandle)&sim_state);
  pthread_mutex_lock(&lock);
  buffer_count = last_is_open = 0;
  pthread_mutex_unlock(&lock);
  cuptiFinalize();
}
