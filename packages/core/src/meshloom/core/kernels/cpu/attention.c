/* Causal attention within sequences that lie end to end, a tile of queries at a time.

   States are [tokens, heads, size]. Scores are held as [keys, TILE], so that the softmax runs down
   the columns and never sums across a vector. Each task writes results of its own, so they do not
   depend on which thread takes it. */

#include <omp.h>
#include <string.h>

#include "vectors.h"

#define TILE 32

/* `native.py` declares the same fields. */
typedef struct {
  const float *query, *key, *value, *upstream;
  float *output, *totals; /* `totals` is the logarithm of each softmax's denominator. */
  float *to_query, *to_key, *to_value, *scratch;
  const count *spans; /* For each sequence: its first query, queries, first key and keys. */
  count sequences, heads, kv_heads, heads_per_task, size, window, threads, scratch_per_thread;
  double scale;
} Job;

/* `rows` queries, of which the first is at the key `own`, and the keys within their reach. */
typedef struct {
  count rows, own, first, keys;
} Tile;

typedef struct {
  float *keys, *values, *to_keys, *to_values, *scores, *to_scores, *turned, *rows, *other_rows;
} Scratch;

static Scratch scratch_of(const Job *job, count keys) {
  float *at = job->scratch + omp_get_thread_num() * job->scratch_per_thread;
  count states = keys * job->size, scores = keys * TILE, tile = TILE * job->size;
  float *by_tile = at + 4 * states, *rest = by_tile + 2 * scores;
  return (Scratch){at,      at + states,      at + 2 * states, at + 3 * states, //
                   by_tile, by_tile + scores, rest,            rest + tile,     rest + 2 * tile};
}

int scratch_floats(count keys, count size) {
  return 4 * keys * size + 2 * keys * TILE + 3 * TILE * size;
}

static void copy_rows(count rows, count size, const float *from, count from_down, float *to,
                      count to_down) {
  for (count row = 0; row < rows; row++)
    for (count at = 0; at < size; at += LANES)
      AT(to + row * to_down + at) = AT(from + row * from_down + at);
}

/* One head's rows lie far apart, and would evict each other from the cache. */
static void gather_keys(const Job *job, const count *span, count head, Scratch s) {
  count size = job->size, down = job->kv_heads * size;
  count start = span[2] * down + head / (job->heads / job->kv_heads) * size;
  copy_rows(span[3], size, job->key + start, down, s.keys, size);
  copy_rows(span[3], size, job->value + start, down, s.values, size);
}

static Tile tile_at(const Job *job, const count *span, count row) {
  count rows = least(TILE, span[1] - row), own = span[3] - span[1] + row;
  count first = job->window && own >= job->window ? own - job->window + 1 : 0;
  return (Tile){rows, own, first, own + rows - first};
}

/* [keys, TILE], from the tile's part of `by_key` and its `rows`. Unused columns are zero. */
static void pair_up(const Job *job, Tile tile, const float *by_key, const float *rows, float factor,
                    float *turned, float *result) {
  count size = job->size;
  if (tile.rows < TILE) memset(turned, 0, size * TILE * sizeof(float));
  for (count row = 0; row < tile.rows; row++)
    for (count at = 0; at < size; at++) turned[at * TILE + row] = rows[row * size + at] * factor;
  Strided left = {by_key + tile.first * size, size, 1};
  multiply(tile.keys, size, TILE, left, turned, result, false);
}

/* [rows, size]: the tile's part of `by_key`, weighted for each query. */
static void mix(const Job *job, Tile tile, const float *weights, const float *by_key, float *rows) {
  const float *right = by_key + tile.first * job->size;
  multiply(tile.rows, tile.keys, job->size, (Strided){weights, 1, TILE}, right, rows, false);
}

/* The transpose of `mix`, added to `by_key`. */
static void spread(const Job *job, Tile tile, const float *weights, const float *rows,
                   float *by_key) {
  float *result = by_key + tile.first * job->size;
  multiply(tile.keys, tile.rows, job->size, (Strided){weights, TILE, 1}, rows, result, true);
}

/* Fills `s.scores`, and leaves the queries in `s.rows`. */
static void score(const Job *job, Tile tile, const float *queries, Scratch s) {
  copy_rows(tile.rows, job->size, queries, job->heads * job->size, s.rows, job->size);
  pair_up(job, tile, s.keys, s.rows, job->scale, s.turned, s.scores);
  for (count row = 0; row < tile.rows; row++) {
    count own = tile.own + row - tile.first;
    for (count key = own + 1; key < tile.keys; key++) s.scores[key * TILE + row] = -INFINITY;
    for (count key = 0; job->window && key <= own - job->window; key++)
      s.scores[key * TILE + row] = -INFINITY;
  }
}

/* `at` counts the heads of all tokens before this tile's first. */
static void forward_tile(const Job *job, Tile tile, count at, Scratch s) {
  count size = job->size;
  float tops[TILE], sums[TILE], *end = s.scores + tile.keys * TILE;
  score(job, tile, job->query + at * size, s);
  for (count lane = 0; lane < TILE; lane += LANES) {
    floats top = AT(s.scores + lane), sum = {0};
    for (float *p = s.scores + lane; p < end; p += TILE) top = larger(AT(p), top);
    for (float *p = s.scores + lane; p < end; p += TILE) sum += AT(p) = exponential(AT(p) - top);
    AT(tops + lane) = top, AT(sums + lane) = sum;
  }
  mix(job, tile, s.scores, s.values, s.rows);
  for (count row = 0; row < tile.rows; row++, at += job->heads) {
    job->totals[at] = tops[row] + logf(sums[row]);
    for (count i = 0; i < size; i += LANES)
      AT(job->output + at * size + i) = AT(s.rows + row * size + i) / sums[row];
  }
}

static void backward_tile(const Job *job, Tile tile, count at, Scratch s) {
  count size = job->size, down = job->heads * size;
  float totals[TILE] = {0}, means[TILE] = {0}, scale = job->scale, *upstream = s.other_rows;
  score(job, tile, job->query + at * size, s);
  copy_rows(tile.rows, size, job->upstream + at * size, down, upstream, size);
  pair_up(job, tile, s.values, upstream, 1, s.turned, s.to_scores);
  for (count row = 0; row < tile.rows; row++) {
    totals[row] = job->totals[at + row * job->heads];
    means[row] = dot(upstream + row * size, job->output + at * size + row * down, size);
  }
  for (count i = 0; i < tile.keys * TILE; i += LANES) {
    floats weights = AT(s.scores + i) = exponential(AT(s.scores + i) - AT(totals + i % TILE));
    AT(s.to_scores + i) = weights * (AT(s.to_scores + i) - AT(means + i % TILE)) * scale;
  }
  spread(job, tile, s.scores, upstream, s.to_values);
  spread(job, tile, s.to_scores, s.rows, s.to_keys);
  mix(job, tile, s.to_scores, s.keys, s.rows);
  copy_rows(tile.rows, size, s.rows, size, job->to_query + at * size, down);
}

/* The backward pass if there is an upstream gradient. `to_key` and `to_value` have a head for each
   of a sequence's tasks. */
void attention(const Job *job) {
  count parts = job->heads / job->heads_per_task, size = job->size;
#pragma omp parallel for schedule(dynamic) num_threads(job->threads)
  for (count task = 0; task < job->sequences * parts; task++) {
    const count *span = job->spans + task / parts * 4, part = task % parts, keys = span[3];
    Scratch s = scratch_of(job, keys);
    gather_keys(job, span, part * job->heads_per_task, s);
    if (job->upstream) memset(s.to_keys, 0, 2 * keys * size * sizeof(float));
    for (count head = part * job->heads_per_task; head < (part + 1) * job->heads_per_task; head++)
      for (count row = 0; row < span[1]; row += TILE) {
        count at = (span[0] + row) * job->heads + head;
        (job->upstream ? backward_tile : forward_tile)(job, tile_at(job, span, row), at, s);
      }
    if (job->upstream) {
      count start = (span[2] * parts + part) * size;
      copy_rows(keys, size, s.to_keys, size, job->to_key + start, parts * size);
      copy_rows(keys, size, s.to_values, size, job->to_value + start, parts * size);
    }
  }
}
