/* A null H100: stands in for the CUDA runtime and driver, cuBLAS, NCCL and NVML.
 *
 * Kernels do nothing, device memory is untouched address space, and all that is read back is zero.
 * What a GPU would have been asked to do goes into a journal, which journal.py reads. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <time.h>

#include <driver_types.h>
#include <vector_types.h>

enum { OUT_OF_MEMORY = 2, NVML_UNSUPPORTED = 3, UNSUPPORTED = 801, NOT_WHILE_CAPTURING = 900 };
enum { GPUS = 8, SMS = 132, CUDA_VERSION = 13000, PAGE = 2 << 20 };
static const size_t MEMORY = (size_t)81079 << 20;

static __thread int device;
static size_t used;

static void *address_space(size_t bytes) {
  char *start = mmap(0, bytes + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return (void *)(((uintptr_t)start + PAGE - 1) & ~(uintptr_t)(PAGE - 1));
}

static void *new_handle(void) {
  static long last = 4096;
  return (void *)__sync_add_and_fetch(&last, 64);
}

static int visible_gpus(void) {
  const char *list = getenv("CUDA_VISIBLE_DEVICES");
  if (!list) return GPUS;
  int count = *list != 0;
  for (; *list; list++) count += *list == ',';
  return count;
}

#define SUCCEEDS(name) int name() { return 0; }
#define FAILS(name, code) int name() { return code; }
#define CREATES(name) int name(void **handle) { *handle = new_handle(); return 0; }
#define ANSWERS(name, value) int name(int *answer) { *answer = (value); return 0; }
#define ANSWERS_FOR_HANDLE(name, value) int name(void *handle, int *answer) { *answer = (value); return 0; }

/* The journal. Keep both types as in journal.py. */

enum Call {
  KERNEL, PRODUCT, DRIVER_KERNEL, DEVICE_COPY, HOST_COPY,
  RECORD_EVENT, WAIT_EVENT, SYNC_EVENT, SYNC_STREAM, SYNC_DEVICE,
  OPEN_COMMUNICATOR, ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, REDUCE, SEND, RECEIVE, GRAPH,
};
typedef struct {
  int64_t call, nanoseconds, device, stream, handle, size, rank, ranks, peer, group, sms;
} Entry;

Entry *null_gpu_journal;
long null_gpu_entries;
static const size_t MOST_ENTRIES = 1 << 26;

__attribute__((constructor)) static void open_journal(void) {
  null_gpu_journal = address_space(MOST_ENTRIES * sizeof(Entry));
}

static __thread struct { int64_t stream, id, kernels; } capture; /* Its id is 0 while there is none. */

static int note(Entry entry) {
  if (capture.id) { /* A graph holds only its own stream's kernels, and the host cannot wait for it. */
    capture.kernels++;
    return entry.call <= DEVICE_COPY && entry.stream == capture.stream ? 0 : NOT_WHILE_CAPTURING;
  }
  struct timespec now; /* Processor time, so that other work on this machine does not count. */
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
  entry.nanoseconds = now.tv_sec * 1000000000L + now.tv_nsec;
  entry.device = device;
  null_gpu_journal[__sync_fetch_and_add(&null_gpu_entries, 1) % MOST_ENTRIES] = entry;
  return 0;
}

/* The device. */

static int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock: case cudaDevAttrMaxBlockDimX: case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 232448;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 233472;
    case cudaDevAttrMaxRegistersPerBlock: case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrWarpSize: case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMultiProcessorCount: return SMS;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrComputeCapabilityMajor: return 9;
    default: return 0;
  }
}

int cudaGetDeviceProperties(struct cudaDeviceProp *p) {
  *p = (struct cudaDeviceProp){
      .name = "NVIDIA H100 80GB HBM3 (null)",
      .totalGlobalMem = MEMORY,
      .major = attribute(cudaDevAttrComputeCapabilityMajor),
      .multiProcessorCount = SMS,
      .warpSize = attribute(cudaDevAttrWarpSize),
      .l2CacheSize = attribute(cudaDevAttrL2CacheSize),
      .memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth),
      .maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock),
      .maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
      .maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor),
      .regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock),
      .regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor),
      .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
      .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
  };
  for (int axis = 0; axis < 3; axis++) {
    p->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    p->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return 0;
}

int cudaSetDevice(int chosen) { device = chosen; return 0; }
int cudaDeviceGetAttribute(int *value, int which) { *value = attribute(which); return 0; }
int cuDeviceGetAttribute(int *value, int which) { *value = attribute(which); return 0; }
int cuDeviceGet(int *found, int index) { *found = index; return 0; }
int cuDevicePrimaryCtxGetState(int asked, unsigned *flags, int *active) { *flags = 0; *active = asked == device; return 0; }
int cudaDeviceGetPCIBusId(char *id) { strcpy(id, "0000:00:00.0"); return 0; }
const char *cudaGetErrorString(int code) { return code ? "null GPU error" : "no error"; }
int cuGetErrorString(int code, const char **text) { *text = cudaGetErrorString(code); return 0; }
ANSWERS(cudaGetDeviceCount, visible_gpus()) ANSWERS(cuDeviceGetCount, visible_gpus())
ANSWERS(cudaGetDevice, device) ANSWERS(cuCtxGetDevice, device) ANSWERS(cudaDeviceCanAccessPeer, 1)
ANSWERS(cudaDriverGetVersion, CUDA_VERSION) ANSWERS(cuDriverGetVersion, CUDA_VERSION)
ANSWERS(cudaRuntimeGetVersion, CUDA_VERSION)
CREATES(cuCtxGetCurrent) CREATES(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuInit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDevicePrimaryCtxRelease) SUCCEEDS(cuDevicePrimaryCtxRelease_v2) SUCCEEDS(cudaDeviceEnablePeerAccess)
SUCCEEDS(cudaGetLastError) SUCCEEDS(cudaPeekAtLastError)
SUCCEEDS(cuLogsRegisterCallback) SUCCEEDS(cuLogsUnregisterCallback)
FAILS(cuGetExportTable, UNSUPPORTED) /* NVRTC asks, for its cache. */
FAILS(cuGetErrorName, UNSUPPORTED) FAILS(cuTensorMapEncodeIm2col, UNSUPPORTED) /* cuDNN links to these. */
FAILS(cuTensorMapEncodeTiled, UNSUPPORTED)

static int unsupported(void) { return UNSUPPORTED; }
int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, uint64_t flags, int *status) {
  *function = dlsym(RTLD_DEFAULT, name) ?: (void *)unsupported;
  if (status) *status = 0;
  return 0;
}

/* Memory, in fixed and in expandable segments. */

static int reserve(size_t bytes) {
  if (used + bytes > MEMORY) return OUT_OF_MEMORY;
  used += bytes;
  return 0;
}

/* A block's size lies in the page before it. */
int cudaMalloc(char **block, size_t bytes) {
  if (reserve(bytes)) return OUT_OF_MEMORY;
  *block = (char *)address_space(bytes + PAGE) + PAGE;
  ((size_t *)*block)[-1] = bytes;
  return 0;
}
int cudaFree(size_t *block) { used -= block ? block[-1] : 0; return 0; }
int cudaMemGetInfo(size_t *free, size_t *total) { *total = MEMORY; *free = MEMORY - used; return 0; }
int cudaHostAlloc(void **block, size_t bytes) { *block = address_space(bytes); return 0; }
int cuMemAddressReserve(void **start, size_t bytes) { *start = address_space(bytes); return 0; }
int cuMemCreate(uint64_t *handle, size_t bytes) { *handle = bytes; return reserve(bytes); }
int cuMemRelease(uint64_t handle) { used -= handle; return 0; }
int cuMemGetAllocationGranularity(size_t *bytes) { *bytes = PAGE; return 0; }
int cudaPointerGetAttributes(struct cudaPointerAttributes *all) { memset(all, 0, sizeof *all); return 0; }
int cuPointerGetAttribute(uint64_t *value, int which, uint64_t pointer) { *value = pointer; return 0; }
int cuPointerGetAttributes(unsigned count, int *which, void **values, uint64_t pointer) {
  enum { MEMORY_TYPE = 2, DEVICE_POINTER = 3, ON_DEVICE = 2 };
  for (unsigned i = 0; i < count; i++) {
    if (which[i] == DEVICE_POINTER) *(uint64_t *)values[i] = pointer;
    if (which[i] == MEMORY_TYPE) *(int *)values[i] = ON_DEVICE;
  }
  return 0;
}
SUCCEEDS(cudaFreeHost) SUCCEEDS(cudaHostRegister) SUCCEEDS(cudaHostUnregister) SUCCEEDS(cudaMemset)
SUCCEEDS(cuMemMap) SUCCEEDS(cuMemUnmap) SUCCEEDS(cuMemSetAccess) SUCCEEDS(cuMemAddressFree)

/* Small uploads arrive, so that a tracer can look up the sequences' lengths. */
int cudaMemcpyAsync(void *target, const void *source, size_t bytes, int kind, int64_t stream) {
  if (kind == cudaMemcpyHostToDevice && bytes <= 4096) memcpy(target, source, bytes);
  if (kind == cudaMemcpyDeviceToHost) memset(target, 0, bytes);
  return note((Entry){kind == cudaMemcpyDeviceToDevice ? DEVICE_COPY : HOST_COPY, .stream = stream, .size = bytes});
}
int cudaMemcpy(void *target, const void *source, size_t bytes, int kind) {
  cudaMemcpyAsync(target, source, bytes, kind, 0);
  return note((Entry){SYNC_STREAM});
}
int cudaMemsetAsync(void *target, int value, size_t bytes, int64_t stream) { return note((Entry){KERNEL, .stream = stream}); }

/* Streams and events. torch waits for no collective that has ended, so here one ends only when it is waited for. */

enum { SLOTS = 1 << 16 };
static long synchronisations = 1, running_since[SLOTS]; /* By event; it is over if that is not the count now. */
static __thread int64_t stream_of_collective = -1;
#define RUNNING_SINCE(event) running_since[(uint64_t)(event) * 0x9E3779B97F4A7C15 >> 48]

static int note_synchronisation(Entry entry) { synchronisations++; return note(entry); }
int cudaEventRecord(int64_t event, int64_t stream) {
  RUNNING_SINCE(event) = stream == stream_of_collective ? synchronisations : 0;
  stream_of_collective = -1;
  return note((Entry){RECORD_EVENT, .stream = stream, .handle = event});
}
int cudaEventRecordWithFlags(int64_t event, int64_t stream) { return cudaEventRecord(event, stream); }
int cudaEventQuery(int64_t event) { return RUNNING_SINCE(event) == synchronisations ? 600 /* Not ready. */ : 0; }
int cudaStreamWaitEvent(int64_t stream, int64_t event) {
  RUNNING_SINCE(event) = 0;
  return note((Entry){WAIT_EVENT, .stream = stream, .handle = event});
}
int cudaEventSynchronize(int64_t event) { return note_synchronisation((Entry){SYNC_EVENT, .handle = event}); }
int cudaStreamSynchronize(int64_t stream) { return note_synchronisation((Entry){SYNC_STREAM, .stream = stream}); }
int cudaDeviceSynchronize(void) { return note_synchronisation((Entry){SYNC_DEVICE}); }
int cudaEventElapsedTime(float *milliseconds) { *milliseconds = 20; return 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0; *greatest = -5; return 0; }
CREATES(cudaStreamCreate) CREATES(cudaStreamCreateWithFlags) CREATES(cudaStreamCreateWithPriority)
CREATES(cudaEventCreate) CREATES(cudaEventCreateWithFlags)
SUCCEEDS(cudaEventDestroy) SUCCEEDS(cudaStreamQuery) SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

/* Graphs. A graph's handle is the number of its kernels. */

int cudaStreamBeginCapture(int64_t stream) {
  capture.stream = stream, capture.id = (int64_t)new_handle(), capture.kernels = 0;
  return 0;
}
int cudaStreamEndCapture(int64_t stream, int64_t *graph) { *graph = capture.kernels; capture.id = 0; return 0; }
int cudaStreamIsCapturing(int64_t stream, int *status) { *status = capture.id && stream == capture.stream; return 0; }
int cuStreamIsCapturing() __attribute__((alias("cudaStreamIsCapturing")));
int cudaStreamGetCaptureInfo(int64_t stream, int *status, int64_t *id, int64_t *graph) {
  if (id) *id = capture.id;
  if (graph) *graph = capture.id;
  return cudaStreamIsCapturing(stream, status);
}
int cudaGraphGetNodes(int64_t graph, void *nodes, size_t *count) { *count = graph; return 0; }
int cudaGraphInstantiateWithFlags(int64_t *instance, int64_t graph) { *instance = graph; return 0; }
int cudaGraphLaunch(int64_t instance, int64_t stream) { return note((Entry){GRAPH, .stream = stream, .size = instance}); }
SUCCEEDS(cudaGraphDestroy) SUCCEEDS(cudaGraphExecDestroy)

/* Kernels: the libraries' through the runtime, and Triton's through the driver, with their thread counts. */

static __thread struct { dim3 grid, block; size_t shared; void *stream; } pushed;
int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
  pushed.grid = grid, pushed.block = block, pushed.shared = shared, pushed.stream = stream;
  return 0;
}
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
  *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream;
  return 0;
}
int cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, int64_t stream) {
  return note((Entry){KERNEL, .stream = stream});
}
int __cudaLaunchKernel() __attribute__((alias("cudaLaunchKernel")));
int cudaLaunchKernelExC(const cudaLaunchConfig_t *launch) { return note((Entry){KERNEL, .stream = (int64_t)launch->stream}); }
int cuLaunchKernel(void *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, int64_t stream) {
  return note((Entry){DRIVER_KERNEL, .stream = stream, .size = (int64_t)gx * gy * gz * bx * by * bz});
}
typedef struct { unsigned gx, gy, gz, bx, by, bz, shared; int64_t stream; } DriverLaunch;
int cuLaunchKernelEx(const DriverLaunch *l) { return cuLaunchKernel(0, l->gx, l->gy, l->gz, l->bx, l->by, l->bz, 0, l->stream); }

enum { MOST_THREADS = 1024, REGISTERS = 32 };
int cudaFuncGetAttributes(struct cudaFuncAttributes *all) {
  *all = (struct cudaFuncAttributes){.maxThreadsPerBlock = MOST_THREADS, .numRegs = REGISTERS, .ptxVersion = 90, .binaryVersion = 90};
  return 0;
}
int cuFuncGetAttribute(int *value, int which) {
  enum { ASKS_THREADS = 0, ASKS_REGISTERS = 4 };
  *value = which == ASKS_THREADS ? MOST_THREADS : which == ASKS_REGISTERS ? REGISTERS : 0;
  return 0;
}
ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2) ANSWERS(cuOccupancyMaxActiveBlocksPerMultiprocessor, 2)
ANSWERS(cuOccupancyMaxActiveClusters, 1)
CREATES(__cudaGetKernel) CREATES(cuModuleLoad) CREATES(cuModuleLoadData) CREATES(cuModuleLoadDataEx) CREATES(cuModuleGetFunction)
SUCCEEDS(cudaFuncSetAttribute) SUCCEEDS(cudaFuncSetCacheConfig) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload)

/* cuBLAS. A product notes how many SMs it was told to keep to; 0 is all. */

static __thread int64_t blas_stream;
int cublasSetStream_v2(void *handle, int64_t stream) { blas_stream = stream; return 0; }
#define MULTIPLIES(name) int name() { return note((Entry){PRODUCT, .stream = blas_stream}); }
MULTIPLIES(cublasGemmEx) MULTIPLIES(cublasGemmStridedBatchedEx) MULTIPLIES(cublasSgemm_v2) MULTIPLIES(cublasSgemmEx)
MULTIPLIES(cublasSgemmStridedBatched) MULTIPLIES(cublasDgemm_v2) MULTIPLIES(cublasDgemmStridedBatched)
MULTIPLIES(cublasSdot_v2) MULTIPLIES(cublasDotEx) MULTIPLIES(cublasSgemv_v2)

int cublasLtMatmulDescCreate(int **sms) { *sms = calloc(1, sizeof **sms); return 0; }
int cublasLtMatmulDescDestroy(int *sms) { free(sms); return 0; }
int cublasLtMatmulDescSetAttribute(int *sms, int which, const int *value) {
  enum { SM_COUNT_TARGET = 15 };
  if (which == SM_COUNT_TARGET) *sms = *value;
  return 0;
}
int cublasLtMatmul(void *handle, const int *sms, void *alpha, void *a, void *a_layout, void *b, void *b_layout, void *beta,
                   void *c, void *c_layout, void *d, void *d_layout, void *algorithm, void *workspace, size_t bytes,
                   int64_t stream) {
  return note((Entry){PRODUCT, .stream = stream, .sms = *sms});
}
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
  *found = 1;
  return 0;
}
ANSWERS_FOR_HANDLE(cublasGetMathMode, 0) ANSWERS_FOR_HANDLE(cublasGetPointerMode_v2, 0)
CREATES(cublasCreate_v2) CREATES(cublasLtCreate) CREATES(cublasLtMatmulPreferenceCreate) CREATES(cublasLtMatrixLayoutCreate)
SUCCEEDS(cublasDestroy_v2) SUCCEEDS(cublasLtDestroy) SUCCEEDS(cublasSetMathMode) SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetWorkspace_v2) SUCCEEDS(cublasSetSmCountTarget)
SUCCEEDS(cublasLtMatmulPreferenceDestroy) SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutDestroy) SUCCEEDS(cublasLtMatrixLayoutSetAttribute)

/* NCCL. A communicator is known by its id, which its first rank makes and torch hands to the others. */

typedef struct { int64_t value, unused[15]; } Id;
typedef struct { int64_t id; int rank, ranks, sms, splits; } Communicator;
typedef struct { size_t size; unsigned magic, version; int blocking, cluster_size, least_sms, most_sms; } Options;
static __thread int64_t open_groups, groups;

static int note_nccl(enum Call call, const Communicator *c, size_t count, int type, int peer, int64_t stream) {
  static const int bytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1}; /* By ncclDataType_t. */
  stream_of_collective = call == OPEN_COMMUNICATOR ? -1 : stream;
  return note((Entry){call, .stream = stream, .handle = c->id, .size = count * bytes[type], .rank = c->rank,
                      .ranks = c->ranks, .peer = peer, .group = open_groups ? groups : 0, .sms = c->sms});
}
int ncclGroupStart(void) { groups += !open_groups++; return 0; }
int ncclGroupEnd(void) { open_groups--; return 0; }
int ncclGetUniqueId(Id *id) { *id = (Id){0}; getrandom(&id->value, sizeof id->value, 0); return 0; }
int ncclCommInitRankConfig(Communicator **c, int ranks, Id id, int rank, const Options *options) {
  *c = malloc(sizeof **c);
  **c = (Communicator){id.value, rank, ranks, options && options->most_sms > 0 ? options->most_sms : 0};
  return note_nccl(OPEN_COMMUNICATOR, *c, 0, 0, -1, 0);
}
int ncclCommInitRank(Communicator **c, int ranks, Id id, int rank) { return ncclCommInitRankConfig(c, ranks, id, rank, 0); }
long null_gpu_split_ranks; /* NCCL learns it from the other ranks, and this driver from adaptations.py. */
int ncclCommSplit(Communicator *parent, int color, int rank, Communicator **c, const Options *options) {
  Id id = {(parent->id * 1000003ull + ++parent->splits) * 1000003ull + color};
  if (c) *c = 0;
  return color < 0 ? 0 : ncclCommInitRankConfig(c, null_gpu_split_ranks, id, rank, options);
}
int ncclCommCount(Communicator *c, int *ranks) { *ranks = c->ranks; return 0; }
int ncclCommUserRank(Communicator *c, int *rank) { *rank = c->rank; return 0; }
int ncclAllReduce(void *in, void *out, size_t n, int type, int how, Communicator *c, int64_t stream) {
  return note_nccl(ALL_REDUCE, c, n, type, -1, stream);
}
int ncclReduceScatter(void *in, void *out, size_t n, int type, int how, Communicator *c, int64_t stream) {
  return note_nccl(REDUCE_SCATTER, c, n * c->ranks, type, -1, stream);
}
int ncclAllGather(void *in, void *out, size_t n, int type, Communicator *c, int64_t stream) {
  return note_nccl(ALL_GATHER, c, n * c->ranks, type, -1, stream);
}
int ncclReduce(void *in, void *out, size_t n, int type, int how, int root, Communicator *c, int64_t stream) {
  return note_nccl(REDUCE, c, n, type, root, stream);
}
int ncclBcast(void *data, size_t n, int type, int root, Communicator *c, int64_t stream) {
  return note_nccl(BROADCAST, c, n, type, root, stream);
}
int ncclBroadcast(void *in, void *out, size_t n, int type, int root, Communicator *c, int64_t stream) {
  return ncclBcast(out, n, type, root, c, stream);
}
int ncclSend(void *data, size_t n, int type, int peer, Communicator *c, int64_t stream) {
  return note_nccl(SEND, c, n, type, peer, stream);
}
int ncclRecv(void *data, size_t n, int type, int peer, Communicator *c, int64_t stream) {
  return note_nccl(RECEIVE, c, n, type, peer, stream);
}
ANSWERS_FOR_HANDLE(ncclCommGetAsyncError, 0)
SUCCEEDS(ncclCommAbort) SUCCEEDS(ncclCommDestroy) SUCCEEDS(ncclCommFinalize) SUCCEEDS(ncclCommRegister)
SUCCEEDS(ncclCommDeregister)

/* NVML, through which torch counts GPUs without starting CUDA. */

SUCCEEDS(nvmlInit) SUCCEEDS(nvmlInit_v2) ANSWERS(nvmlDeviceGetCount_v2, GPUS)
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count) { *count = 0; return 0; }
SUCCEEDS(nvmlDeviceGetHandleByPciBusId_v2) FAILS(nvmlDeviceGetNvLinkRemoteDeviceType, NVML_UNSUPPORTED)
FAILS(nvmlDeviceGetNvLinkRemotePciInfo_v2, NVML_UNSUPPORTED)
FAILS(nvmlSystemGetCudaDriverVersion_v2, NVML_UNSUPPORTED) FAILS(nvmlDeviceGetGpuFabricInfoV, NVML_UNSUPPORTED)
