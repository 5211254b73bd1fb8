/* silu(gate) * up and its gradients, each in one pass. The length is a multiple of a vector's. */

#include "vectors.h"

INLINE floats sigmoid(floats x) {
  floats zero = {0}, small = exponential(-larger(-x, x));
  words is_negative = (words)(x < 0);
  words above = ((words)small & is_negative) | ((words)(zero + 1) & ~is_negative);
  return (floats)above / (1 + small);
}

void gate(count length, count threads, const float *gate, const float *up, float *result) {
#pragma omp parallel for num_threads(threads)
  for (count at = 0; at < length; at += LANES)
    AT(result + at) = AT(gate + at) * sigmoid(AT(gate + at)) * AT(up + at);
}

void gate_backward(count length, count threads, const float *gate, const float *up,
                   const float *upstream, float *to_gate, float *to_up) {
#pragma omp parallel for num_threads(threads)
  for (count at = 0; at < length; at += LANES) {
    floats x = AT(gate + at), open = sigmoid(x), passed = AT(upstream + at) * open;
    AT(to_gate + at) = passed * (1 + x * (1 - open)) * AT(up + at);
    AT(to_up + at) = passed * x;
  }
}
