/* A library that uses the real headers of NVTX's payload extension, for test programs to call. */
#include <nvtx3/nvToolsExtPayload.h>

static nvtxEventAttributes_t attributes(const char *name, nvtxPayloadData_t *data) {
  nvtxEventAttributes_t event = {.version = NVTX_VERSION, .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                 .messageType = NVTX_MESSAGE_TYPE_ASCII, .message.ascii = name};
  if (data->payload) event.payloadType = NVTX_PAYLOAD_TYPE_EXT, event.reserved0 = 1, event.payload.ullValue = (uintptr_t)data;
  return event;
}

static uint64_t define(const char *domain, const char *name, uint64_t id, const nvtxPayloadSchemaEntry_t *entries, size_t count, size_t packing) {
  nvtxPayloadSchemaAttr_t schema = {
      .fieldMask = NVTX_PAYLOAD_SCHEMA_ATTR_FIELD_NAME | NVTX_PAYLOAD_SCHEMA_ATTR_FIELD_TYPE | NVTX_PAYLOAD_SCHEMA_ATTR_FIELD_ENTRIES |
                   NVTX_PAYLOAD_SCHEMA_ATTR_FIELD_NUM_ENTRIES | NVTX_PAYLOAD_SCHEMA_ATTR_FIELD_ALIGNMENT | (id ? NVTX_PAYLOAD_SCHEMA_ATTR_FIELD_SCHEMA_ID : 0),
      .name = name, .type = NVTX_PAYLOAD_SCHEMA_TYPE_STATIC, .entries = entries, .numEntries = count, .packAlign = packing, .schemaId = id};
  return nvtxPayloadSchemaRegister(nvtxDomainCreateA(domain), &schema);
}

/* A schema of unsigned numbers, each of 8 or 4 bytes. */
void define_numbers(const char *domain, uint64_t id, const char **names, const size_t *sizes, size_t count) {
  nvtxPayloadSchemaEntry_t entries[8] = {0};
  for (size_t i = 0; i < count; i++)
    entries[i].name = names[i], entries[i].type = sizes[i] == 8 ? NVTX_PAYLOAD_ENTRY_TYPE_UINT64 : NVTX_PAYLOAD_ENTRY_TYPE_INT;
  define(domain, NULL, id, entries, count, 0);
}

void push(const char *domain, const char *name, uint64_t id, const void *bytes, size_t size) {
  nvtxPayloadData_t data = {id, size, bytes};
  nvtxEventAttributes_t event = attributes(name, &data);
  nvtxDomainRangePushEx(nvtxDomainCreateA(domain), &event);
}

void pop(const char *domain, uint64_t id, const void *bytes, size_t size) {
  if (bytes) nvtxRangePopPayload(nvtxDomainCreateA(domain), &(nvtxPayloadData_t){id, size, bytes}, 1);
  else nvtxDomainRangePop(nvtxDomainCreateA(domain));
}

/* Every kind of field and every function, with offsets left to the tool. */
void show_all(void) {
  nvtxDomainHandle_t domain = nvtxDomainCreateA("app");
  nvtxPayloadEnum_t phases[] = {{.name = "prefill", .value = 1}, {.name = "decode", .value = 2}};
  nvtxPayloadEnumAttr_t phase = {.fieldMask = NVTX_PAYLOAD_ENUM_ATTR_FIELD_ENTRIES | NVTX_PAYLOAD_ENUM_ATTR_FIELD_NUM_ENTRIES | NVTX_PAYLOAD_ENUM_ATTR_FIELD_SIZE,
                                 .entries = phases, .numEntries = 2, .sizeOfEnum = 2};
  nvtxPayloadSchemaEntry_t inner[] = {{.type = NVTX_PAYLOAD_ENTRY_TYPE_DOUBLE, .name = "mean"}, {.type = NVTX_PAYLOAD_ENTRY_TYPE_UINT8, .name = "n"}};
  struct {
    int8_t bias; uint64_t tokens; float rate; uint16_t phase; int32_t secret, shape[3];
    struct { double mean; uint8_t n; } loss;
    char title[8]; const char *user; nvtxStringHandle_t model; void *opaque; int32_t last;
  } request = {-3, 1ull << 40, 0.5f, 2, 7, {4, -5, 6}, {1.25, 9}, "request", "ada", nvtxDomainRegisterStringA(domain, "llama"), (void *)1, 42};
  nvtxPayloadSchemaEntry_t entries[] = {
      {.type = NVTX_PAYLOAD_ENTRY_TYPE_INT8, .name = "bias"},
      {.type = NVTX_PAYLOAD_ENTRY_TYPE_UINT64, .name = "tokens"},
      {.type = NVTX_PAYLOAD_ENTRY_TYPE_FLOAT, .name = "rate"},
      {.type = nvtxPayloadEnumRegister(domain, &phase), .name = "phase"},
      {.type = NVTX_PAYLOAD_ENTRY_TYPE_INT32, .name = "secret", .flags = NVTX_PAYLOAD_ENTRY_FLAG_HIDE},
      {.type = NVTX_PAYLOAD_ENTRY_TYPE_INT32, .name = "shape", .flags = NVTX_PAYLOAD_ENTRY_FLAG_ARRAY_FIXED_SIZE, .arrayOrUnionDetail = 3},
      {.type = define("app", NULL, 0, inner, 2, 0), .name = "loss"},
      {.type = NVTX_PAYLOAD_ENTRY_TYPE_CSTRING, .name = "title", .flags = NVTX_PAYLOAD_ENTRY_FLAG_EVENT_MESSAGE, .arrayOrUnionDetail = 8},
      {.type = NVTX_PAYLOAD_ENTRY_TYPE_CSTRING, .name = "user", .flags = NVTX_PAYLOAD_ENTRY_FLAG_POINTER | NVTX_PAYLOAD_ENTRY_FLAG_DEEP_COPY},
      {.type = NVTX_PAYLOAD_ENTRY_TYPE_NVTX_REGISTERED_STRING_HANDLE, .name = "model"},
      {.type = NVTX_PAYLOAD_ENTRY_TYPE_INT32, .name = "opaque", .flags = NVTX_PAYLOAD_ENTRY_FLAG_POINTER},
      {.type = NVTX_PAYLOAD_ENTRY_TYPE_INT32}};
  uint64_t schema = define("app", NULL, 0, entries, sizeof entries / sizeof *entries, 0);
  struct __attribute__((packed)) { uint8_t code; uint32_t length; } reply = {200, 70000};
  nvtxPayloadSchemaEntry_t tight[] = {{.type = NVTX_PAYLOAD_ENTRY_TYPE_UINT8, .name = "code"}, {.type = NVTX_PAYLOAD_ENTRY_TYPE_UINT32, .name = "length"}};
  nvtxPayloadData_t asked = {schema, SIZE_MAX, &request}, answered = {define("app", "reply", 0, tight, 2, 1), sizeof reply, &reply};

  nvtxRangePushPayload(domain, &asked, 1), nvtxRangePopPayload(domain, &answered, 1);
  nvtxRangeEndPayload(domain, nvtxRangeStartPayload(domain, &answered, 1), NULL, 0);
  nvtxPayloadData_t cut = {schema, 12, &request}, unknown = {12345678901, 8, &request};
  nvtxEventAttributes_t short_one = attributes("cut short", &cut), unregistered = attributes("unregistered", &unknown);
  nvtxDomainMarkEx(domain, &short_one), nvtxDomainMarkEx(domain, &unregistered);
  reply.code = 44, nvtxMarkPayload(domain, &answered, 1);
}
