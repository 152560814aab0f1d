// Gathers and scatters byte ranges between engine pages, the HBM pool and pinned host memory.
// The host decides what goes where; this only moves it. It includes nothing, so NVRTC needs no headers.

struct Piece {
    unsigned long long source, target, length;
};

constexpr unsigned WARP = 32;
// Loads in flight for each thread. Across PCIe, throughput is the bytes in flight over the round trip.
constexpr unsigned DEPTH = 4;

template <typename Word>
__device__ void move(const Piece piece, const unsigned lane) {
    const Word* __restrict__ source = reinterpret_cast<const Word*>(piece.source);
    Word* __restrict__ target = reinterpret_cast<Word*>(piece.target);
    const unsigned long long words = piece.length / sizeof(Word);
    unsigned long long at = lane;
    for (; at + (DEPTH - 1) * WARP < words; at += DEPTH * WARP) {
        Word held[DEPTH];
#pragma unroll
        for (unsigned k = 0; k < DEPTH; ++k) held[k] = source[at + k * WARP];
#pragma unroll
        for (unsigned k = 0; k < DEPTH; ++k) target[at + k * WARP] = held[k];
    }
    for (; at < words; at += WARP) target[at] = source[at];
}

// One warp copies one piece at a time, in the widest words that its addresses and length allow.
// Any grid works, with blocks of whole warps.
extern "C" __global__ void copy_pieces(const Piece* __restrict__ pieces, const unsigned long long count) {
    const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
    const unsigned warps = gridDim.x * blockDim.x / WARP, lane = thread % WARP;
    for (unsigned long long i = thread / WARP; i < count; i += warps) {
        const Piece piece = pieces[i];
        const unsigned long long bits = piece.source | piece.target | piece.length;
        if (bits % 16 == 0) {
            move<uint4>(piece, lane);
        } else if (bits % 4 == 0) {
            move<unsigned>(piece, lane);
        } else {
            move<unsigned char>(piece, lane);
        }
    }
}
