/* A matrix product in bf16, on processors with AVX-512's dot product of bf16 pairs.

   oneDNN compiles code for each shape, and nearly every packed micro-batch has new ones. Here a
   task copies some columns of the right matrix into a panel of pairs, and passes six rows of the
   left at a time over it. An element is summed in fp32, by one thread in one order, and is rounded
   once. */

#include "vectors.h"

#if defined(__AVX512BF16__) && LANES == 16
#include <immintrin.h>

#define VECTORS 4
#define ROWS 6
#define MOST_DEPTH 4096 /* a panel of 512 KiB stays in the second cache */

typedef uint32_t pair __attribute__((aligned(2), may_alias));

typedef struct {
  count depth, columns, left_down;
  float factor;
  bool add;
} Shape;

INLINE words widened(const uint16_t *values) {
  return __builtin_convertvector(*(const halves *)values, words);
}

/* Sixteen pairs of each of sixteen columns, whose values lie one after the other. */
INLINE void turn_square(const uint16_t *from, count across, words *to, int vectors) {
  const words low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  words square[LANES], next[LANES];
#pragma GCC unroll 16
  for (int at = 0; at < LANES; at++) square[at] = (words)_mm512_loadu_si512(from + at * across);
#pragma GCC unroll 4
  for (int round = 0; round < 4; round++) {
#pragma GCC unroll 8
    for (int at = 0; at < LANES / 2; at++) {
      next[2 * at] = __builtin_shuffle(square[at], square[at + LANES / 2], low);
      next[2 * at + 1] = __builtin_shuffle(square[at], square[at + LANES / 2], low + LANES / 2);
    }
#pragma GCC unroll 16
    for (int at = 0; at < LANES; at++) square[at] = next[at];
  }
#pragma GCC unroll 16
  for (int at = 0; at < LANES; at++) to[at * vectors] = square[at];
}

/* [depth, vectors * LANES] as [depth / 2, vectors] of pairs. An odd depth ends in a zero. */
static void pack(count depth, int vectors, const uint16_t *right, count down, count across,
                 words *panel) {
  count step = 0;
  if (across == 1) {
    for (; step + 1 < depth; step += 2)
      for (int vector = 0; vector < vectors; vector++) {
        const uint16_t *from = right + step * down + vector * LANES;
        panel[step / 2 * vectors + vector] = widened(from) | widened(from + down) << 16;
      }
  } else if (down == 1) {
    step = depth - depth % (2 * LANES);
    for (int vector = 0; vector < vectors; vector++)
      for (count at = 0; at < step; at += 2 * LANES)
        turn_square(right + vector * LANES * across + at, across,
                    panel + at / 2 * vectors + vector, vectors);
  }
  for (; step < depth; step += 2)
    for (count column = 0; column < vectors * LANES; column++) {
      const uint16_t *from = right + step * down + column * across;
      pair second = step + 1 < depth ? from[down] : 0;
      ((pair *)panel)[step / 2 * vectors * LANES + column] = from[0] | second << 16;
    }
}

INLINE floats add_pairs(floats sum, uint32_t left, words right) {
  return (floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)_mm512_set1_epi32(left), (__m512bh)right);
}

INLINE void tile(int rows, int vectors, Shape shape, const uint16_t *left, const words *panel,
                 uint16_t *result) {
  floats sums[ROWS][VECTORS] = {0};
  for (count step = 0; step + 1 < shape.depth; step += 2, panel += vectors)
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++)
#pragma GCC unroll 4
      for (int at = 0; at < vectors; at++)
        sums[row][at] =
            add_pairs(sums[row][at], *(pair *)(left + row * shape.left_down + step), panel[at]);
#pragma GCC unroll 6
  for (int row = 0; row < rows; row++)
#pragma GCC unroll 4
    for (int at = 0; at < vectors; at++) {
      floats sum = sums[row][at];
      if (shape.depth % 2)
        sum = add_pairs(sum, left[row * shape.left_down + shape.depth - 1], panel[at]);
      uint16_t *to = result + row * shape.columns + at * LANES;
      sum *= shape.factor;
      if (shape.add) sum += (floats)(widened(to) << 16);
      *(halves *)to = (halves)_mm512_cvtneps_pbh((__m512)sum);
    }
}

INLINE void down_a_panel(count rows, int vectors, Shape shape, const uint16_t *left,
                         const words *panel, uint16_t *result) {
  while (rows) {
    int now = rows >= ROWS ? ROWS : rows >= 2 ? 2 : 1;
    if (now == ROWS) tile(ROWS, vectors, shape, left, panel, result);
    if (now == 2) tile(2, vectors, shape, left, panel, result);
    if (now == 1) tile(1, vectors, shape, left, panel, result);
    rows -= now, left += now * shape.left_down, result += now * shape.columns;
  }
}

/* Apart from its caller, or gcc runs out of registers for the sums. */
__attribute__((noinline)) static void some_rows_by_pairs(count rows, int vectors, Shape shape,
    const uint16_t *left, const words *panel, uint16_t *result) {
  if (vectors == 4) down_a_panel(rows, 4, shape, left, panel, result);
  if (vectors == 3) down_a_panel(rows, 3, shape, left, panel, result);
  if (vectors == 2) down_a_panel(rows, 2, shape, left, panel, result);
  if (vectors == 1) down_a_panel(rows, 1, shape, left, panel, result);
}

int most_bf16_depth(void) { return MOST_DEPTH; }

/* Set or add `factor * left @ right`. The columns are a multiple of a vector's. */
void bf16_product(count rows, count depth, count columns, count threads, count left_down,
                  count right_down, count right_across, count add, const uint16_t *left,
                  const uint16_t *right, uint16_t *result, double factor) {
  count panels = (columns + VECTORS * LANES - 1) / (VECTORS * LANES);
  /* The panels that do not divide among the threads are divided by rows. */
  count whole = panels - panels % threads;
  Shape shape = {depth, columns, left_down, factor, add};
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (count task = 0; task < whole + (panels - whole) * threads; task++) {
    _Alignas(64) words panel[MOST_DEPTH / 2 * VECTORS];
    count index = task, first = 0, stop = rows;
    if (task >= whole) {
      count band = (task - whole) % threads;
      index = whole + (task - whole) / threads;
      first = rows * band / threads, stop = rows * (band + 1) / threads;
    }
    count column = index * VECTORS * LANES;
    int vectors = least(VECTORS, (columns - column) / LANES);
    pack(depth, vectors, right + column * right_across, right_down, right_across, panel);
    some_rows_by_pairs(stop - first, vectors, shape, left + first * left_down, panel,
                       result + first * columns + column);
  }
}

#else
int most_bf16_depth(void) { return 0; }
#endif
