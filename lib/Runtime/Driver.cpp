//===- Driver.cpp - Opens libcuda and checks what it finds ----------------===//

#include "attn/Runtime/Driver.h"

#include <dlfcn.h>
#include <map>
#include <mutex>

using namespace attnrt;

constexpr int kOldestDriver = 13000;

void *attnrt::findDriverFunction(const char *name) {
  static void *library = [] {
    void *opened = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!opened)
      fail("found no NVIDIA driver (", dlerror(),
           "); a kernel needs an NVIDIA GPU and driver 580 or newer");
    return opened;
  }();
  void *function = dlsym(library, name);
  if (!function)
    fail("the NVIDIA driver has no ", name,
         "; a kernel needs driver 580 or newer");
  return function;
}

void attnrt::failDriverCall(const char *name, int status) {
  const char *text = nullptr;
  DriverFunction<int, const char **>{"cuGetErrorString"}.unchecked(status,
                                                                   &text);
  fail(name, " failed: ", text ? text : "unknown error", " (CUDA error ",
       status, ")");
}

const Driver &Driver::get() {
  static const Driver driver = [] {
    int version = 0;
    DriverFunction<int *>{"cuDriverGetVersion"}(&version);
    if (version < kOldestDriver)
      fail("the NVIDIA driver supports CUDA ", version / 1000, ".",
           version % 1000 / 10,
           ", but a kernel needs CUDA 13.0, which is driver 580 or newer");
    DriverFunction<unsigned>{"cuInit"}(0);
    return Driver();
  }();
  return driver;
}

ContextGuard::ContextGuard(int device) {
  const Driver &driver = Driver::get();
  int current = -1;
  driver.getCurrentContext(&context);
  if (context)
    driver.getContextDevice(&current);
  if (current == device)
    return;
  // Retained once and for good, since releasing it could destroy what was
  // loaded.
  static std::mutex mutex;
  static std::map<int, Handle> primaries;
  std::scoped_lock lock(mutex);
  if (!primaries[device])
    driver.retainPrimaryContext(&primaries[device], device);
  context = primaries[device];
  driver.pushContext(context);
  isPushed = true;
}

ContextGuard::~ContextGuard() {
  if (isPushed)
    Driver::get().popContext.unchecked(&context);
}

Handle attnrt::getCapturingGraph(Handle stream) {
  int status = 0;
  Handle graph = nullptr;
  Driver::get().getCapture(stream, &status, nullptr, &graph, nullptr, nullptr,
                           nullptr);
  return status == /*active*/ 1 ? graph : nullptr;
}

DeviceInfo::DeviceInfo(int device) {
  enum Attribute : uint8_t { Multiprocessors = 16, Major = 75, Minor = 76 };
  const Driver &driver = Driver::get();
  char text[256] = {};
  int major = 0, minor = 0;
  driver.getDevice(&device, device);
  driver.getDeviceName(text, sizeof(text) - 1, device);
  driver.getDeviceAttribute(&major, Major, device);
  driver.getDeviceAttribute(&minor, Minor, device);
  driver.getDeviceAttribute(&multiprocessors, Multiprocessors, device);
  name = text;
  target = Target::parse("sm_" + std::to_string(10 * major + minor));
}
