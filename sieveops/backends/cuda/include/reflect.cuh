// What params.py's generated assertions need to compare a field list with its struct.
#pragma once
#include "include/common.cuh"

// NVRTC has no `offsetof`.
#define OFFSET_OF(Struct, field) __INTADDR__(&static_cast<Struct*>(nullptr)->field)

namespace reflect {

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <class T>
constexpr bool is_pointer = false;
template <class T>
constexpr bool is_pointer<T*> = true;

}  // namespace reflect
