// A product of a few tokens with a weight in fp32, in tiles that fill the 16 registers of AVX2.
// Each weight is read from memory once, and that overlaps with the arithmetic. The libraries take turns at the two.

#include <stdint.h>

#define LANES 8
#define VECTORS (PANEL / LANES)
#define TILE_TOKENS 6

typedef float Vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float))));

// It is inlined for each number of tokens, so that the sums stay in registers.
static inline __attribute__((always_inline)) void multiply_tile(const float *inputs, const float *panel,
                                                                float *outputs, const int tokens, int64_t depth,
                                                                int64_t width, const char *ahead, int64_t pace) {
    Vector sums[TILE_TOKENS][VECTORS] = {0};
#pragma GCC unroll 4
    for (int64_t feature = 0; feature < depth; feature++) {
        const Vector *weights = (const Vector *)(panel + feature * PANEL);
        __builtin_prefetch(ahead + feature * pace, 0, 2);
        for (int token = 0; token < tokens; token++)
            for (int i = 0; i < VECTORS; i++) sums[token][i] += inputs[token * depth + feature] * weights[i];
    }
    for (int token = 0; token < tokens; token++)
        for (int i = 0; i < VECTORS; i++) ((Vector *)(outputs + token * width))[i] = sums[token][i];
}

// Inputs are [tokens, depth], panels [width / PANEL, depth, PANEL], and outputs [tokens, width].
void multiply(const float *inputs, const float *panels, float *outputs, int64_t tokens, int64_t depth, int64_t width,
              int threads) {
    int64_t tiles = (tokens + TILE_TOKENS - 1) / TILE_TOKENS;
#pragma omp parallel for schedule(guided, 4) num_threads(threads)
    for (int64_t column = 0; column < width; column += PANEL) {
        const float *panel = panels + column * depth;
        for (int64_t tile = 0; tile < tiles; tile++) {
            // Each tile fetches its share of the next panel. Fetching past the last one does no harm.
            int64_t pace = (PANEL * sizeof(float) + tiles - 1) / tiles;
            const char *ahead = (const char *)(panel + depth * PANEL) + tile * depth * pace;
            int64_t first = tile * tokens / tiles, stop = (tile + 1) * tokens / tiles;
            const float *own = inputs + first * depth;
            float *results = outputs + first * width + column;
            switch (stop - first) {
                case 1: multiply_tile(own, panel, results, 1, depth, width, ahead, pace); break;
                case 2: multiply_tile(own, panel, results, 2, depth, width, ahead, pace); break;
                case 3: multiply_tile(own, panel, results, 3, depth, width, ahead, pace); break;
                case 4: multiply_tile(own, panel, results, 4, depth, width, ahead, pace); break;
                case 5: multiply_tile(own, panel, results, 5, depth, width, ahead, pace); break;
                default: multiply_tile(own, panel, results, TILE_TOKENS, depth, width, ahead, pace);
            }
        }
    }
}
