// As much of libamdhip64 as CuPy needs to allocate and launch. It prints each launch as a line of JSON.
// tests/support/mock_rocm.py adds the other functions that CuPy links to, which all fail.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kSuccess = 0, kInvalidImage = 200, kInvalidHandle = 400, kElfAmdGpu = 224 };

const char* hipGetErrorName(int status) { return status == kInvalidHandle ? "hipErrorInvalidHandle" : "hipError"; }
const char* hipGetErrorString(int status) { return "from the mock"; }
int hipGetLastError(void) { return kSuccess; }
int hipGetDeviceCount(int* count) { return *count = 1, kSuccess; }
int hipGetDevice(int* index) { return *index = 0, kSuccess; }
int hipSetDevice(int index) { return kSuccess; }

int hipGetDevicePropertiesR0600(char* properties, int index) {
  enum { kSize = 1472, kName = 0, kTotalGlobalMem = 288, kMultiProcessorCount = 388, kGcnArchName = 1160 };
  memset(properties, 0, kSize);
  strcpy(properties + kName, "Mock Instinct");
  *(size_t*)(properties + kTotalGlobalMem) = 192ul << 30;
  *(int*)(properties + kMultiProcessorCount) = 304;
  strcpy(properties + kGcnArchName, getenv("MOCK_ARCH") ?: "gfx942:sramecc+:xnack-");
  return kSuccess;
}

int hipMemGetInfo(size_t* left, size_t* total) { return *left = *total = 192ul << 30, kSuccess; }
int hipMalloc(void** memory, size_t size) { return posix_memalign(memory, 512, size); }
int hipFree(void* memory) { return free(memory), kSuccess; }

// A stream is known only to the runtime that made it.
static struct Stream { int is_capturing; } streams[16];
static int stream_count;
static int is_ours(struct Stream* stream) { return stream >= streams && stream < streams + stream_count; }

int hipStreamCreateWithPriority(struct Stream** stream, unsigned flags, int priority) {
  *stream = &streams[stream_count++];
  return kSuccess;
}

int hipStreamDestroy(struct Stream* stream) { return kSuccess; }
int hipStreamBeginCapture(struct Stream* stream, int mode) { return stream->is_capturing = 1, kSuccess; }

int hipStreamGetCaptureInfo(struct Stream* stream, int* status, uint64_t* id) {
  if (!is_ours(stream)) return kInvalidHandle;
  *status = stream->is_capturing, *id = 1ul << 40;
  return kSuccess;
}

// There is one graph, which owns one user object.
static struct UserObject { void* pointer; void (*destroy)(void*); } user_object, *graph;

int hipStreamGetCaptureInfo_v2(struct Stream* stream, int* status, uint64_t* id, void** found, void* nodes, void* count) {
  return *found = &graph, hipStreamGetCaptureInfo(stream, status, id);
}

int hipUserObjectCreate(void** object, void* pointer, void (*destroy)(void*), unsigned references, unsigned flags) {
  user_object = (struct UserObject){pointer, destroy};
  return *object = &user_object, references == 1 && flags == 1 ? kSuccess : kInvalidHandle;
}

int hipGraphRetainUserObject(struct UserObject** owner, struct UserObject* object, unsigned count, unsigned moves) {
  return *owner = object, count == 1 && moves == 1 ? kSuccess : kInvalidHandle;
}

// A write waits in its stream until that is synchronised, which here also destroys the graph.
static uint32_t *queued_word, queued_value;

int hipHostMalloc(void** memory, size_t size, unsigned flags) { return hipMalloc(memory, size); }
int hipStreamWriteValue32(struct Stream* stream, uint32_t* word, uint32_t value, unsigned flags) {
  return queued_word = word, queued_value = value, is_ours(stream) ? kSuccess : kInvalidHandle;
}

int hipStreamSynchronize(struct Stream* stream) {
  if (queued_word) *queued_word = queued_value;
  if (graph) graph->destroy(graph->pointer);
  return queued_word = NULL, graph = NULL, kSuccess;
}

int hipModuleLoad(void** module, const char* path) {
  uint16_t header[10] = {0};
  FILE* file = fopen(path, "rb");
  if (file) fread(header, sizeof header, 1, file), fclose(file);
  *module = streams;
  return header[9] == kElfAmdGpu ? kSuccess : kInvalidImage;
}

int hipModuleUnload(void* module) { return kSuccess; }
int hipModuleGetFunction(char** function, void* module, const char* name) { return *function = strdup(name), kSuccess; }

int hipModuleLaunchKernel(char* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                          unsigned block_y, unsigned block_z, unsigned shared_bytes, struct Stream* stream,
                          uint64_t** params, void** extra) {
  if (stream && !is_ours(stream)) return kInvalidHandle;
  printf("{\"kernel\": \"%s\", \"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], \"shared_bytes\": %u, "
         "\"stream\": %lu, \"first_word\": %lu}\n",
         function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, (uintptr_t)stream, params[0][0]);
  return fflush(stdout);
}

// CuPy's prebuilt kernels register themselves as they load.
void* __hipRegisterFatBinary(void* code) { return code; }
