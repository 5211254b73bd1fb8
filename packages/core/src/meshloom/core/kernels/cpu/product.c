/* A matrix product, for processors on which torch's library is slower.

   A task copies a block of the right matrix into panels of two vectors, which stay in the second
   cache, and passes six rows of the left at a time over them. Each element of the result is summed
   by one thread in one order, so it does not depend on the number of threads. */

#include "vectors.h"

#define PANEL (2 * LANES)
#define COLUMNS 96
#define DEPTH 576
#define ROWS 6

/* [depth, columns] as panels [columns / PANEL, depth, PANEL], times `factor`. */
static void pack(count depth, count columns, Strided right, float factor, float *panels) {
  for (count column = 0; column < columns; column += PANEL, panels += depth * PANEL) {
    const float *from = right.values + column * right.across;
    for (count step = 0; step < depth; step++) {
      float *to = panels + step * PANEL;
      if (right.across == 1) {
        AT(to) = AT(from + step * right.down) * factor;
        AT(to + LANES) = AT(from + step * right.down + LANES) * factor;
      } else {
#pragma GCC unroll 32
        for (count at = 0; at < PANEL; at++)
          to[at] = from[step * right.down + at * right.across] * factor;
      }
    }
  }
}

INLINE void across_panels(int rows, count depth, count columns, const float *left, count left_down,
                          const float *panels, float *result, count result_down, bool add) {
  for (count column = 0; column < columns; column += PANEL) {
    floats sums[ROWS][2] = {0};
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++) __builtin_prefetch(result + row * result_down + column, 1);
    for (count step = 0; step < depth; step++, panels += PANEL) {
      floats first = AT(panels), second = AT(panels + LANES);
#pragma GCC unroll 6
      for (int row = 0; row < rows; row++) {
        sums[row][0] += left[row * left_down + step] * first;
        sums[row][1] += left[row * left_down + step] * second;
      }
    }
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++) {
      float *to = result + row * result_down + column;
      if (add) sums[row][0] += AT(to), sums[row][1] += AT(to + LANES);
      AT(to) = sums[row][0], AT(to + LANES) = sums[row][1];
    }
  }
}

/* Apart from its caller, or gcc runs out of registers for the sums. */
__attribute__((noinline)) static void six_rows(count depth, count columns, const float *left,
    count left_down, const float *panels, float *result, count result_down, bool add) {
  across_panels(ROWS, depth, columns, left, left_down, panels, result, result_down, add);
}

int panel(void) { return PANEL; }

/* Set or add `factor * left @ right`. The columns are a multiple of a panel's. */
void product(count rows, count depth, count columns, count threads, count left_down,
             count right_down, count right_across, count add, const float *left,
             const float *right, float *result, double factor) {
  count blocks = (columns + COLUMNS - 1) / COLUMNS, turns = (depth + DEPTH - 1) / DEPTH;
  count bands = blocks % threads && blocks < 8 * threads ? threads : 1;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (count task = 0; task < blocks * bands; task++) {
    _Alignas(64) float panels[DEPTH * COLUMNS];
    count column = task / bands * COLUMNS, wide = least(COLUMNS, columns - column);
    count first = rows * (task % bands) / bands, stop = rows * (task % bands + 1) / bands;
    for (count turn = 0; turn < turns; turn++) {
      count start = depth * turn / turns, deep = depth * (turn + 1) / turns - start;
      const float *block = right + start * right_down + column * right_across;
      pack(deep, wide, (Strided){block, right_down, right_across}, factor, panels);
      for (count row = first, now; row < stop; row += now) {
        const float *from = left + row * left_down + start;
        float *to = result + row * columns + column;
        now = stop - row >= ROWS ? ROWS : 1;
        if (now == ROWS) six_rows(deep, wide, from, left_down, panels, to, columns, add || turn);
        else across_panels(1, deep, wide, from, left_down, panels, to, columns, add || turn);
      }
    }
  }
}
