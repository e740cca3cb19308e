//===- Driver.h - The CUDA driver, opened at run time -----------*- C++ -*-===//

#ifndef ATTN_RUNTIME_DRIVER_H
#define ATTN_RUNTIME_DRIVER_H

#include "attn/Runtime/Chip.h"
#include "attn/Runtime/Element.h"

#include <bit>

namespace attnrt {

using Handle = void *;

void *findDriverFunction(const char *name);
[[noreturn]] void failDriverCall(const char *name, int status);

/// A driver function that throws if it fails.
template <typename... Parameters>
struct DriverFunction {
  void operator()(Parameters... arguments) const {
    if (int status = unchecked(arguments...))
      failDriverCall(name, status);
  }

  const char *name;
  int (*unchecked)(Parameters...) =
      std::bit_cast<int (*)(Parameters...)>(findDriverFunction(name));
};

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], sharedBytes;
  Handle stream;
  const LaunchAttribute *attributes;
  unsigned attributeCount;
};

/// Declared here, so that building needs no CUDA headers. Enumerations are
/// ints.
struct Driver {
  /// Throws if there is no driver, or one that is too old.
  static const Driver &get();

  DriverFunction<int *, int> getDevice{"cuDeviceGet"};
  DriverFunction<int *, int, int> getDeviceAttribute{"cuDeviceGetAttribute"};
  DriverFunction<char *, int, int> getDeviceName{"cuDeviceGetName"};
  DriverFunction<Handle *, int> retainPrimaryContext{
      "cuDevicePrimaryCtxRetain"};
  DriverFunction<Handle *> getCurrentContext{"cuCtxGetCurrent"};
  DriverFunction<int *> getContextDevice{"cuCtxGetDevice"};
  DriverFunction<Handle, unsigned long long *> getContextId{"cuCtxGetId"};
  DriverFunction<Handle> pushContext{"cuCtxPushCurrent_v2"};
  DriverFunction<Handle *> popContext{"cuCtxPopCurrent_v2"};
  DriverFunction<Handle *, const void *, void *, void *, unsigned, void *,
                 void *, unsigned>
      loadLibrary{"cuLibraryLoadData"};
  DriverFunction<Handle> unloadLibrary{"cuLibraryUnload"};
  DriverFunction<Handle *, Handle> getModule{"cuLibraryGetModule"};
  DriverFunction<Handle *, Handle, const char *> getFunction{
      "cuModuleGetFunction"};
  DriverFunction<Handle, int, int> setFunctionAttribute{"cuFuncSetAttribute"};
  DriverFunction<const LaunchConfig *, Handle, void **, void **> launch{
      "cuLaunchKernelEx"};
  DriverFunction<void *, int, unsigned, void *, const uint64_t *,
                 const uint64_t *, const uint32_t *, const uint32_t *, int, int,
                 int, int>
      encodeTensorMap{"cuTensorMapEncodeTiled"};
  DriverFunction<void *, int, const void *> getPointerAttribute{
      "cuPointerGetAttribute"};
  DriverFunction<void **, size_t> allocate{"cuMemAlloc_v2"};
  DriverFunction<void *> free{"cuMemFree_v2"};
  DriverFunction<void *, const void *, size_t> copy{"cuMemcpy"};
  DriverFunction<void *, unsigned char, size_t, Handle> fill{"cuMemsetD8Async"};
  DriverFunction<void *, size_t, unsigned char, size_t, size_t, Handle>
      fillRows{"cuMemsetD2D8Async"};
  DriverFunction<Handle *, unsigned> createStream{"cuStreamCreate"};
  DriverFunction<Handle> destroyStream{"cuStreamDestroy_v2"};
  DriverFunction<Handle> synchronizeStream{"cuStreamSynchronize"};
  DriverFunction<Handle, unsigned long long *> getStreamId{"cuStreamGetId"};
  DriverFunction<Handle, int *, void *, Handle *, void *, void *, void *>
      getCapture{"cuStreamGetCaptureInfo_v3"};
  DriverFunction<Handle *, void *, void (*)(void *), unsigned, unsigned>
      createUserObject{"cuUserObjectCreate"};
  DriverFunction<Handle, Handle, unsigned, unsigned> giveToGraph{
      "cuGraphRetainUserObject"};
  DriverFunction<int *> exchangeCaptureMode{
      "cuThreadExchangeStreamCaptureMode"};
  DriverFunction<Handle *, unsigned> createEvent{"cuEventCreate"};
  DriverFunction<Handle> destroyEvent{"cuEventDestroy_v2"};
  DriverFunction<Handle> queryEvent{"cuEventQuery"};
  DriverFunction<Handle, Handle> recordEvent{"cuEventRecord"};
  DriverFunction<float *, Handle, Handle> getElapsedTime{"cuEventElapsedTime"};
};

/// Makes a context of a device current for as long as it lives. That is the
/// thread's own if it has one there, and otherwise the primary one.
class ContextGuard {
public:
  explicit ContextGuard(int device);
  ~ContextGuard();
  ContextGuard(const ContextGuard &) = delete;
  ContextGuard &operator=(const ContextGuard &) = delete;

  Handle context = nullptr;

private:
  bool isPushed = false;
};

/// Lets this thread load and allocate while a stream is being captured.
class RelaxedCapture {
public:
  RelaxedCapture() { driver.exchangeCaptureMode(&mode); }
  ~RelaxedCapture() { driver.exchangeCaptureMode.unchecked(&mode); }
  RelaxedCapture(const RelaxedCapture &) = delete;
  RelaxedCapture &operator=(const RelaxedCapture &) = delete;

private:
  const Driver &driver = Driver::get();
  int mode = 2;
};

/// The graph that `stream` is being captured into, or null.
Handle getCapturingGraph(Handle stream);

struct DeviceInfo {
  /// Throws if its chip is too old.
  explicit DeviceInfo(int device);

  std::string name;
  Target target;
  int multiprocessors = 0;
};

} // namespace attnrt

#endif // ATTN_RUNTIME_DRIVER_H
