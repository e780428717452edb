// Stands in for the CUDA runtime: memory, streams, events, copies and sticky errors.
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <pthread.h>
#include <thread>
#include <vector>
#include <cuda_runtime_api.h>

namespace {
struct Copy { void* target; std::vector<char> bytes; long number; };
struct Event { long copies; double reached; };
double busy_until = 0;
std::vector<Copy> on_their_way;
std::recursive_mutex lock;
long copies = 0;
cudaError_t sticky = cudaSuccess;
thread_local cudaError_t last = cudaSuccess;
void (*listener)(const char*, size_t) = nullptr;
const cudaError_t NO_KERNEL = cudaErrorNoKernelImageForDevice;
const size_t MEMORY = size_t(16) << 30;

void tell(const char* what, size_t bytes = 0) { if (listener) listener(what, bytes); }
double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }
Event next_event() { return {copies, std::max(now(), busy_until)}; }
void arrive(Event event) {
  std::this_thread::sleep_for(std::chrono::duration<double>(event.reached - now()));
  long upto = event.copies;
  std::lock_guard<std::recursive_mutex> held(lock);
  while (!on_their_way.empty() && on_their_way[0].number <= upto) {
    memcpy(on_their_way[0].target, on_their_way[0].bytes.data(), on_their_way[0].bytes.size());
    on_their_way.erase(on_their_way.begin());
  }
}
bool pending(Event event) {
  return event.reached > now() || (!on_their_way.empty() && on_their_way[0].number <= event.copies);
}
std::vector<std::pair<char*, size_t>> pinned;
bool is_pinned(const void* p) {
  for (auto [start, size] : pinned) if (p >= start && p < start + size) return true;
  return false;
}
}

#define CALL(name, arguments, ...) \
  cudaError_t name arguments { if (sticky) return last = sticky; __VA_ARGS__; return cudaSuccess; }

extern "C" {
void pretend_listen(void (*f)(const char*, size_t)) { listener = f; }
void pretend_work(double seconds) { busy_until = next_event().reached + seconds; }
void pretend_assert() { sticky = cudaErrorAssert; }
int pretend_error() { return sticky; }
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) { *flags = 0, *active = 1; return 0; }
cudaError_t cudaGetLastError() { auto e = sticky ? sticky : last; last = cudaSuccess; return e; }
cudaError_t cudaPeekAtLastError() { return sticky ? sticky : last; }
cudaError_t cudaGetDeviceCount(int* n) { *n = 1; return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* v) { *v = CUDART_VERSION; return cudaSuccess; }
cudaError_t cudaGetDevice(int* d) { *d = 0; return sticky == cudaErrorInitializationError ? sticky : cudaSuccess; }
// These are reached by an operator that has not been sent to the CPU.
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { return last = NO_KERNEL; }
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, void*) { return last = NO_KERNEL; }
CALL(cudaGetDriverEntryPointByVersion,
  (const char* name, void** f, unsigned, unsigned long long, cudaDriverEntryPointQueryResult* status),
  *f = strcmp(name, "cuDevicePrimaryCtxGetState") ? nullptr : (void*)cuDevicePrimaryCtxGetState;
  if (status) *status = *f ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound)
CALL(cudaSetDevice, (int))
CALL(cudaGetDeviceProperties, (cudaDeviceProp* p, int),
  memset(p, 0, sizeof *p); strcpy(p->name, "Pretend GPU");
  p->major = 8, p->totalGlobalMem = MEMORY, p->multiProcessorCount = 40, p->warpSize = 32;
  p->maxThreadsPerBlock = p->maxThreadsPerMultiProcessor = 1024;
  for (int i = 0; i < 3; i++) p->maxThreadsDim[i] = 1024, p->maxGridSize[i] = 65535)
CALL(cudaMemGetInfo, (size_t* free, size_t* total), *free = *total = MEMORY)
CALL(cudaMalloc, (void** p, size_t n),
  static int once = pthread_atfork(nullptr, nullptr, [] { sticky = cudaErrorInitializationError; });
  *p = aligned_alloc(512, n))
CALL(cudaFree, (void* p), free(p))
CALL(cudaHostAlloc, (void** p, size_t n, unsigned), *p = aligned_alloc(512, n); pinned.emplace_back((char*)*p, n))
CALL(cudaFreeHost, (void*))
CALL(cudaPointerGetAttributes, (cudaPointerAttributes* a, const void* p),
  memset(a, 0, sizeof *a); a->type = is_pinned(p) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered)
CALL(cudaMemsetAsync, (void* p, int value, size_t n, cudaStream_t), memset(p, value, n))
CALL(cudaMemcpyAsync, (void* to, const void* from, size_t n, cudaMemcpyKind kind, cudaStream_t),
  if (kind == cudaMemcpyDeviceToHost) tell("read", n);
  if (kind == cudaMemcpyDeviceToHost && is_pinned(to)) {
    std::lock_guard<std::recursive_mutex> held(lock);
    on_their_way.push_back({to, std::vector<char>((char*)from, (char*)from + n), ++copies});
    memset(to, 0xFF, n);
  } else memmove(to, from, n))
CALL(cudaDeviceSynchronize, (), tell("wait"); arrive(next_event()))
CALL(cudaStreamSynchronize, (cudaStream_t), tell("wait"); arrive(next_event()))
CALL(cudaStreamQuery, (cudaStream_t), if (pending(next_event())) return cudaErrorNotReady)
CALL(cudaStreamWaitEvent, (cudaStream_t, cudaEvent_t, unsigned))
CALL(cudaStreamCreateWithPriority, (cudaStream_t* s, unsigned, int), *s = (cudaStream_t) new long)
CALL(cudaDeviceGetStreamPriorityRange, (int* least, int* greatest), *least = 0, *greatest = -3)
CALL(cudaStreamIsCapturing, (cudaStream_t, cudaStreamCaptureStatus* s), *s = cudaStreamCaptureStatusNone)
CALL(cudaStreamGetCaptureInfo, (cudaStream_t, cudaStreamCaptureStatus* s, unsigned long long*, cudaGraph_t*,
  const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*), *s = cudaStreamCaptureStatusNone)
CALL(cudaThreadExchangeStreamCaptureMode, (cudaStreamCaptureMode*))
CALL(cudaEventCreateWithFlags, (cudaEvent_t* e, unsigned), *e = (cudaEvent_t) new Event{})
CALL(cudaEventDestroy, (cudaEvent_t e), delete (Event*)e)
CALL(cudaEventRecord, (cudaEvent_t e, cudaStream_t), *(Event*)e = next_event())
CALL(cudaEventRecordWithFlags, (cudaEvent_t e, cudaStream_t, unsigned), *(Event*)e = next_event())
CALL(cudaEventQuery, (cudaEvent_t e), if (pending(*(Event*)e)) return cudaErrorNotReady)
CALL(cudaEventElapsedTime, (float* ms, cudaEvent_t a, cudaEvent_t b),
  if (pending(*(Event*)a) || pending(*(Event*)b)) return last = cudaErrorNotReady;
  *ms = (((Event*)b)->reached - ((Event*)a)->reached) * 1000)
CALL(cudaEventSynchronize, (cudaEvent_t e), tell("event"); arrive(*(Event*)e))
}
