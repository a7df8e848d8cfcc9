// Where the widened keys lie: each request's positions in a run of their own. A cache with no table is one request.
#pragma once
#include "include/batch.cuh"

struct Placement {
  int* firsts;    // each request's first widened key, or -1 if it is not widened
  int* ends;      // ascending; the last is the number of widened keys
  int* has_hole;  // set if a widened position lies on a page outside the cache
  int requests;
};

// How many of the ascending values are at most `value`.
INLINE int count_up_to(const int* values, int count, int value) {
  int low = 0;
  while (count > 0) {
    const int half = count / 2;
    if (values[low + half] <= value) low += half + 1, count -= half + 1;
    else count = half;
  }
  return low;
}
