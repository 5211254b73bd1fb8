/* SwiGLU, RMSNorm and rotary positions, each in one pass. A row's width is a multiple of a
   vector's, and for the rotation of two. */

#include "vectors.h"

INLINE floats sigmoid(floats x) {
  floats zero = {0}, small = exponential(-larger(-x, x));
  words is_negative = (words)(x < 0);
  words above = ((words)small & is_negative) | ((words)(zero + 1) & ~is_negative);
  return (floats)above / (1 + small);
}

void gate(count rows, count width, count threads, const float *gate, const float *up,
          float *result) {
#pragma omp parallel for num_threads(threads)
  for (count at = 0; at < rows * width; at += LANES)
    AT(result + at) = AT(gate + at) * sigmoid(AT(gate + at)) * AT(up + at);
}

void gate_backward(count rows, count width, count threads, const float *upstream,
                   const float *gate, const float *up, float *to_gate, float *to_up) {
#pragma omp parallel for num_threads(threads)
  for (count at = 0; at < rows * width; at += LANES) {
    floats x = AT(gate + at), open = sigmoid(x), passed = AT(upstream + at) * open;
    AT(to_gate + at) = passed * (1 + x * (1 - open)) * AT(up + at);
    AT(to_up + at) = passed * x;
  }
}

void norm(count rows, count width, count threads, const float *hidden, const float *weight,
          float *result, float *inverse, double eps) {
#pragma omp parallel for num_threads(threads)
  for (count row = 0; row < rows; row++) {
    const float *x = hidden + row * width;
    float scale = inverse[row] = 1 / sqrtf(dot(x, x, width) / width + (float)eps);
    for (count at = 0; at < width; at += LANES)
      AT(result + row * width + at) = AT(x + at) * scale * AT(weight + at);
  }
}

/* Only the gradient of the rows. */
void norm_backward(count rows, count width, count threads, const float *upstream,
                   const float *hidden, const float *inverse, const float *weight, float *result) {
#pragma omp parallel for num_threads(threads)
  for (count row = 0; row < rows; row++) {
    const float *x = hidden + row * width, scale = inverse[row];
    float *to = result + row * width;
    for (count at = 0; at < width; at += LANES)
      AT(to + at) = AT(upstream + row * width + at) * AT(weight + at);
    float along = dot(to, x, width) * scale * scale / width;
    for (count at = 0; at < width; at += LANES)
      AT(to + at) = (AT(to + at) - AT(x + at) * along) * scale;
  }
}

/* A row is one head, and the `heads` of a token share a row of `cos` and of `sin`. */
void rotary(count rows, count width, count threads, const float *states, const float *cos,
            const float *sin, float *result, count heads, count transposed) {
  count half = width / 2;
#pragma omp parallel for num_threads(threads)
  for (count row = 0; row < rows; row++)
    for (count at = 0; at < half; at += LANES) {
      count own = row * width + at, angle = row / heads * width + at;
      floats first = AT(states + own), second = AT(states + own + half);
      floats into_first = transposed ? AT(sin + angle + half) : -AT(sin + angle);
      floats into_second = transposed ? -AT(sin + angle) : AT(sin + angle + half);
      AT(result + own) = first * AT(cos + angle) + second * into_first;
      AT(result + own + half) = second * AT(cos + angle + half) + first * into_second;
    }
}
