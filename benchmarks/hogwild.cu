// A baseline in the style of cuMF_SGD: a warp takes a rating, and writes both rows with plain
// stores. K is the row length, a multiple of 32. With HALF, rows are stored as fp16.

#if HALF
typedef unsigned short Stored;
__device__ float widen(Stored bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
__device__ Stored narrow(float value) {
    Stored bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#else
typedef float Stored;
__device__ float widen(Stored value) { return value; }
__device__ Stored narrow(float value) { return value; }
#endif

constexpr int SHARE = K / 32;  // a thread's columns
constexpr int BATCH = 128;     // consecutive ratings that a warp takes, so that they share cache lines
struct alignas(SHARE * sizeof(Stored)) Piece { Stored at[SHARE]; };

extern "C" __global__ void hogwild(const int* __restrict__ users, const int* __restrict__ items,
                                   const float* __restrict__ ratings, long long count,
                                   Piece* user_rows, Piece* item_rows, float lr, float reg) {
    const int lane = threadIdx.x % 32;
    const long long warp = (blockIdx.x * (long long)blockDim.x + threadIdx.x) / 32;
    const long long warps = gridDim.x * (long long)blockDim.x / 32;
    for (long long first = warp * BATCH; first < count; first += warps * BATCH) {
        for (long long at = first; at < first + BATCH && at < count; ++at) {
            Piece* p_at = user_rows + users[at] * 32LL + lane;
            Piece* q_at = item_rows + items[at] * 32LL + lane;
            Piece p = *p_at, q = *q_at;
            float dot = 0;
            for (int c = 0; c < SHARE; ++c) dot += widen(p.at[c]) * widen(q.at[c]);
            for (int gap = 16; gap; gap /= 2) dot += __shfl_xor_sync(~0u, dot, gap);
            const float e = ratings[at] - dot;
            for (int c = 0; c < SHARE; ++c) {
                const float x = widen(p.at[c]), y = widen(q.at[c]);
                p.at[c] = narrow(x + lr * (e * y - reg * x));
                q.at[c] = narrow(y + lr * (e * x - reg * y));
            }
            *p_at = p;
            *q_at = q;
        }
    }
}
