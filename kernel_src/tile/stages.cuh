// The stages of a circular buffer in shared memory. A kernel that has no use for the buffer gives it none.
#pragma once
#include "target/target.cuh"

namespace rtc {

template <class T, int kCount>
struct Stages {
  T stages[kCount];
  RTC_FN T& operator[](u32 n) { return stages[n % kCount]; }
};

template <class T>
struct Stages<T, 0> {
  RTC_FN T& operator[](u32) { return *reinterpret_cast<T*>(this); }
};

}  // namespace rtc
