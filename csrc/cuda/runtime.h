// What the binding sees of the CUDA back end. Needs no CUDA header.
#pragma once

#include "core/workspace.h"

namespace detops::cuda {

// The stream and the scratch memory of one call.
class Context {
 public:
  virtual void* stream() const = 0;

  // Calls `layout(workspace)` twice: to size one allocation, then to carve it. The arrays last
  // until the call ends or recycles them.
  template <class Layout>
  void carve(Layout layout) {
    Workspace sizer;
    layout(sizer);
    Workspace carver(allocate(sizer.bytes()));
    layout(carver);
  }

  // Gives back every array. Work that is already queued may still use them.
  virtual void recycle() = 0;

 protected:
  ~Context() = default;

 private:
  virtual void* allocate(int64_t bytes) = 0;
};

// Queues the problem's work on the stream, and does not wait. Each <op>.cu specialises it.
template <class Problem>
void solve(const Problem& problem, Context& context);

void set_device(int index);

// Queues a copy within the device.
void copy(const Context& context, void* to, const void* from, int64_t bytes);

// Queues a fill with zeros.
void clear(const Context& context, void* memory, int64_t bytes);

// Waits for the stream.
void copy_to_host(const Context& context, void* to, const void* from, int64_t bytes);

}  // namespace detops::cuda
