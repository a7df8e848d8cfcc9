// Types and small helpers for every kernel. NVRTC has no standard headers, so none is used.
// The other headers in this folder hold one namespace each; docs/kernels/writing.md lists them.
#pragma once

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

constexpr u32 FULL_WARP = 0xffffffffu;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LN_2 = 0.6931471805599453f;

INLINE float infinity() { return __int_as_float(0x7f800000); }
INLINE float not_a_number() { return __int_as_float(0x7fffffff); }

template <class T>
__host__ __device__ constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

// A kernel may start while its predecessor on the stream still runs. Every thread calls this before its first access
// to global memory. Inputs must not be read through `__ldg` or a `__restrict__` pointer, as the compiler may hoist
// such a load above the wait.
INLINE void wait_for_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Lets the next kernel's blocks start their set-up. They still wait for all of this kernel before reading its results.
INLINE void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// The primitives name shared memory by its 32-bit address.
INLINE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// The warp's index, in a form that the compiler knows to be the same in all its lanes.
INLINE int warp_index() { return __shfl_sync(FULL_WARP, threadIdx.x / 32, 0); }
INLINE int lane_index() { return threadIdx.x % 32; }

// It keeps a NaN.
INLINE float relu(float value) {
  float result;
  asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(result) : "f"(value));
  return result;
}

INLINE float fast_exp2(float value) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(value));
  return power;
}

INLINE float fast_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
