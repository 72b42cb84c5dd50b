// One decoding step's attention on a CPU. It is compiled for a head's SIZE, and with BF16 set for a cache of that type.

#include <stdint.h>
#include <string.h>

// Not from math.h, which offers the vector form only with -ffast-math. That flag changes how a whole process rounds.
__attribute__((simd("notinbranch"), const)) float expf(float);
float tanhf(float);

#define BLOCK 64  // Keys whose logits are held at once.

#if BF16
typedef uint16_t Stored;
static inline float as_float(Stored number) {
    uint32_t bits = (uint32_t)number << 16;
    float result;
    memcpy(&result, &bits, sizeof result);
    return result;
}
#else
typedef float Stored;
static inline float as_float(Stored number) { return number; }
#endif

// Each is [slots, key heads, length, SIZE].
typedef struct {
    const Stored *keys, *values;
    int64_t length;
} Cache;

// A softmax over the keys so far. Its weights are relative to the greatest logit.
typedef struct {
    float greatest, weight, sum[SIZE];
} Running;

static void add_keys(Running *so_far, const float *query, Cache cache, int64_t row, int64_t first, int64_t stop,
                     float scale, float cap) {
    for (int64_t start = first < 0 ? 0 : first; start < stop; start += BLOCK) {
        const Stored *keys = cache.keys + (row * cache.length + start) * SIZE;
        const Stored *values = cache.values + (row * cache.length + start) * SIZE;
        int count = stop - start < BLOCK ? stop - start : BLOCK;
        float logits[BLOCK] = {0}, weights[BLOCK], greatest = so_far->greatest;
        for (int key = 0; key < count; key++) {
            float product = 0;
            for (int i = 0; i < SIZE; i++) product += query[i] * as_float(keys[key * SIZE + i]);
            logits[key] = product * scale;
        }
        for (int key = 0; cap && key < count; key++) logits[key] = tanhf(logits[key] / cap) * cap;
#pragma omp simd reduction(max : greatest)
        for (int key = 0; key < count; key++) greatest = logits[key] > greatest ? logits[key] : greatest;
        for (int key = count; key < BLOCK; key++) logits[key] = greatest;
        for (int key = 0; key < BLOCK; key++) weights[key] = expf(logits[key] - greatest);

        float shrink = expf(so_far->greatest - greatest), weight = so_far->weight * shrink, sum[SIZE];
        for (int i = 0; i < SIZE; i++) sum[i] = so_far->sum[i] * shrink;
        for (int key = 0; key < count; key++) {
            weight += weights[key];
            for (int i = 0; i < SIZE; i++) sum[i] += weights[key] * as_float(values[key * SIZE + i]);
        }
        so_far->greatest = greatest;
        so_far->weight = weight;
        memcpy(so_far->sum, sum, sizeof sum);
    }
}

// Queries and outputs are [tokens, heads, SIZE]. Each token has four numbers in `places`: its response's slot, its
// place in that response, its prompt's slot and that prompt's length. A window or a cap of 0 is none.
void attend(const float *queries, float *outputs, const int64_t *places, const float *sinks, Cache responses,
            Cache prompts, int tokens, int heads, int key_heads, int window, float scale, float cap, int threads) {
#pragma omp parallel for collapse(2) schedule(dynamic, 8) num_threads(threads)
    for (int key_head = 0; key_head < key_heads; key_head++) {
        for (int token = 0; token < tokens; token++) {
            const int64_t *own = places + 4 * token;
            int64_t slot = own[0], place = own[1], prompt_slot = own[2], prompt_length = own[3];
            int64_t first = window ? place + 1 - window : -prompt_length;  // From the response's start.
            for (int head = key_head * heads / key_heads; head < (key_head + 1) * heads / key_heads; head++) {
                int64_t offset = ((int64_t)token * heads + head) * SIZE;
                Running so_far = {sinks ? sinks[head] : -1e30f, sinks ? 1 : 0, {0}};
                add_keys(&so_far, queries + offset, prompts, prompt_slot * key_heads + key_head, prompt_length + first,
                         prompt_length, scale, cap);
                add_keys(&so_far, queries + offset, responses, slot * key_heads + key_head, first, place + 1, scale, cap);
                for (int i = 0; i < SIZE; i++) outputs[offset + i] = so_far.sum[i] / so_far.weight;
            }
        }
    }
}
