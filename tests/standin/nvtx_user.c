/* A library that uses the real NVTX headers, for test programs to call. */
#include <nvtx3/nvToolsExt.h>
#include <nvtx3/nvToolsExtCuda.h>

int push(const char *name) { return nvtxRangePushA(name); }
int push_wide(const wchar_t *name) { return nvtxRangePushW(name); }
int pop(void) { return nvtxRangePop(); }
int start(const char *name) { return nvtxRangeStartA(name); }
void end(int id) { nvtxRangeEnd(id); }
void mark(const char *name) { nvtxMarkA(name); }
void name_thread(unsigned thread, const char *name) { nvtxNameOsThreadA(thread, name); }
void name_stream(size_t stream, const char *name) { nvtxNameCuStreamA((CUstream)(stream << 8), name); }
void pop_in(const char *domain) { nvtxDomainRangePop(nvtxDomainCreateA(domain)); }

void push_registered_in(const char *domain_name, const char *name, int payload) {
  nvtxDomainHandle_t domain = nvtxDomainCreateA(domain_name);
  nvtxEventAttributes_t attributes = {.version = NVTX_VERSION, .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                      .payloadType = NVTX_PAYLOAD_TYPE_INT32, .payload.iValue = payload,
                                      .messageType = NVTX_MESSAGE_TYPE_REGISTERED,
                                      .message.registered = nvtxDomainRegisterStringA(domain, name)};
  nvtxDomainRangePushEx(domain, &attributes);
}

volatile long registered;
void register_for_ever(void) {
  for (;; registered++) nvtxDomainRegisterStringA(NULL, "step");
}

void burst(int count) {
  while (count--) nvtxRangePushA("burst"), nvtxRangePop();
}
