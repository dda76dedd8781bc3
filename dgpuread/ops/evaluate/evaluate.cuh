// What every kernel that program.py generates is made of: the instructions of expr/instructions.py, on one row's values.
//
// A thread owns its rows of every output, and a warp owns whole words of their bitmaps. The only shared word names the
// first instruction that failed, and is written by atomicMin. Null rows are computed too, so every function here and in
// the functions' own headers must be safe on any value.
#include "cuda/common.cuh"
#include "ops/evaluate/utf8.cuh"

constexpr int THREADS = 256;
constexpr u32 NO_FAILURE = 0xFFFFFFFFu;
constexpr double WORD_RANGE = 18446744073709551616.0;  // 2^64

struct i256 {
    u128 low;
    u128 high;

    i256() = default;
    DEVICE i256(i128 value) : low(value), high(value >> 127) {}
    DEVICE i256(u128 low, u128 high) : low(low), high(high) {}
    DEVICE explicit operator i128() const { return low; }
};

// Each type that can be compared has == and <=, from which the generator makes the rest.
DEVICE bool operator==(i256 a, i256 b) { return a.low == b.low && a.high == b.high; }
DEVICE bool operator<=(i256 a, i256 b) { return a.high == b.high ? a.low <= b.low : i128(a.high) < i128(b.high); }
DEVICE i256 operator+(i256 a, i256 b) { return {a.low + b.low, a.high + b.high + (a.low + b.low < a.low)}; }
DEVICE i256 operator-(i256 a, i256 b) { return {a.low - b.low, a.high - b.high - (a.low < b.low)}; }

DEVICE i256 operator*(i256 a, i256 b) {
    const u128 a0 = u64(a.low), a1 = a.low >> 64, b0 = u64(b.low), b1 = b.low >> 64;
    const u128 inner = a1 * b0 + (a0 * b0 >> 64), middle = a0 * b1 + u64(inner);
    return {a.low * b.low, a1 * b1 + (inner >> 64) + (middle >> 64) + a.low * b.high + a.high * b.low};
}

template <class T> DEVICE bool negative(T value) { return !(T(0) <= value); }
template <class T> DEVICE T magnitude(T value) { return negative(value) ? T(0) - value : value; }

// Long division, a bit at a time. It rounds towards zero, as the built-in types do.
template <class = void> __device__ __noinline__ i256 long_quotient(i256 a, i256 b) {
    i256 bits = magnitude(a), rest = i128(0);
    const i256 divisor = magnitude(b);
    for (int bit = 0; bit < 256; ++bit) {
        rest = rest + rest + i128(negative(bits));
        bits = bits + bits;
        if (divisor <= rest) rest = rest - divisor, bits.low |= 1;
    }
    return negative(a) == negative(b) ? bits : i256(0) - bits;
}

DEVICE i256 quotient(i256 a, i256 b) { return long_quotient(a, b); }
template <class T> DEVICE T quotient(T a, T b) { return negative(b) && b == T(-1) ? T(u128(0) - a) : a / b; }

template <class T> DEVICE T floordiv(T a, T b) {
    if (b == T(0)) return b;
    const T near = quotient(a, b);
    return negative(a) != negative(b) && !(T(near * b) == a) ? near - T(1) : near;
}

template <class T> DEVICE T mod(T a, T b) {
    if (b == T(0) || (negative(b) && b == T(-1))) return T(0);
    const T rest = a - quotient(a, b) * b;
    return negative(rest) != negative(b) && !(rest == T(0)) ? rest + b : rest;
}

DEVICE double mod(double a, double b) {
    const double rest = fmod(a, b);
    return rest == 0 ? copysign(0.0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}
DEVICE float mod(float a, float b) { return mod(double(a), double(b)); }

// NumPy's steps. floor(a / b) would not agree with `mod` where the division rounds up to a whole number, as in 1 / 0.1.
template <class T> DEVICE T float_floordiv(T a, T b) {
    if (b == 0) return a / b;
    const T rest = fmod(a, b), near = (a - rest) / b - T(rest != 0 && (rest < 0) != (b < 0)), whole = floor(near);
    if (near == 0) return copysign(T(0), a / b);
    return near - whole > T(0.5) ? whole + 1 : whole;
}
DEVICE double floordiv(double a, double b) { return float_floordiv(a, b); }
DEVICE float floordiv(float a, float b) { return float_floordiv(a, b); }

// Integers of up to 64 bits are checked by computing in 128.
template <class T> DEVICE u128 widened(T value) { return i128(value); }

DEVICE double shifted_in(double high, u128 words) { return (high * WORD_RANGE + u64(words >> 64)) * WORD_RANGE + u64(words); }
DEVICE double to_double(i128 value) { return (value < 0 ? -1 : 1) * shifted_in(0, value < 0 ? 0 - u128(value) : value); }

DEVICE double to_double(i256 value) {
    const i256 size = magnitude(value);
    return (negative(value) ? -1 : 1) * shifted_in(shifted_in(0, size.high), size.low);
}

DEVICE float from_half(u16 bits) {
    const u32 exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent ? __uint_as_float((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13)
                                : fraction / 16777216.0f;
    return bits >> 15 ? -size : size;
}

DEVICE u16 to_half(double value) {
    const u16 sign = u64(__double_as_longlong(value)) >> 63 << 15;
    if (!(fabs(value) < 65520)) return sign | (value == value ? 0x7C00 : 0x7E00);
    const int exponent = greater(int(__double_as_longlong(value) >> 52 & 2047) - 1023, -14);
    return sign | ((exponent + 14 << 10) + int(rint(ldexp(fabs(value), 10 - exponent))));
}

template <class T> DEVICE T from_words(u64 word) { return T(word); }
template <> DEVICE float from_words<float>(u64 word) { return __uint_as_float(word); }
template <> DEVICE double from_words<double>(u64 word) { return __longlong_as_double(word); }
template <class T> DEVICE T from_words(u64 low, u64 high) { return u128(high) << 64 | low; }

template <class T> DEVICE T from_words(u64 first, u64 second, u64 third, u64 fourth) {
    return {from_words<u128>(first, second), from_words<u128>(third, fourth)};
}

template <class T> DEVICE T load(u64 address, i64 row) { return __ldg(reinterpret_cast<const T*>(address) + row); }
template <> DEVICE bool load<bool>(u64 address, i64 row) { return load<u8>(address, row); }

template <> DEVICE i128 load<i128>(u64 address, i64 row) {
    return from_words<i128>(load<u64>(address, 2 * row), load<u64>(address, 2 * row + 1));
}

template <> DEVICE i256 load<i256>(u64 address, i64 row) {
    return {u128(load<i128>(address, 2 * row)), u128(load<i128>(address, 2 * row + 1))};
}

// With no offsets, every value is `width` bytes.
DEVICE Text load_text(u64 data, u64 offsets, i64 width, i64 row) {
    const i64 start = offsets ? load<i64>(offsets, row) : row * width;
    return {reinterpret_cast<const u8*>(data) + start, offsets ? load<i64>(offsets, row + 1) - start : width};
}

DEVICE bool load_valid(u64 validity, i64 row) { return !validity || load<u32>(validity, row >> 5) >> (row & 31) & 1; }

// Every lane of a warp must call it, for 32 neighbouring rows.
DEVICE void store_valid(u64 validity, i64 row, bool live, bool valid) {
    if (!validity) return;
    const u32 word = __ballot_sync(ALL_LANES, live && valid);
    if (live && lane_id() == 0) reinterpret_cast<u32*>(validity)[row >> 5] = word;
}

template <class T> DEVICE void store(u64 address, i64 row, T value) { reinterpret_cast<T*>(address)[row] = value; }

// Each thread computes ROWS rows. The first word of `constants` receives the number of an instruction that fails.
// A lane past the last row computes that row again, so that whole warps reach `store_valid`.
template <class Row, int ROWS, class Arguments>
DEVICE void evaluate_tile(const Arguments& words, u64 constants, i64 rows) {
    const i64 start = i64(blockIdx.x) * THREADS * ROWS, first = start + threadIdx.x;
    u32 failure = NO_FAILURE;
    if (ROWS > 1 && start + THREADS * ROWS <= rows) {  // A full tile needs no branch, so all its loads come first.
        Row results[ROWS];
#pragma unroll
        for (int i = 0; i < ROWS; ++i)
            results[i] = Row::compute(words, constants, first + i * THREADS, first + i * THREADS, failure);
#pragma unroll
        for (int i = 0; i < ROWS; ++i) results[i].write(words, first + i * THREADS, true);
    } else {
#pragma unroll 1
        for (int i = 0; i < ROWS; ++i) {
            const i64 own_row = first + i * THREADS;
            Row::compute(words, constants, lesser(own_row, rows - 1), own_row, failure).write(words, own_row, own_row < rows);
        }
    }
    if (failure != NO_FAILURE) atomicMin(reinterpret_cast<u32*>(constants), failure);
}

// The length of the common prefix of two ranges of `count` bytes.
DEVICE i64 common_prefix(const u8* a, const u8* b, i64 count) {
    i64 same = 0;
#pragma unroll 1
    while (same < count && a[same] == b[same]) ++same;
    return same;
}

DEVICE bool holds_at(Text text, i64 at, Text part) { return common_prefix(text.data + at, part.data, part.size) == part.size; }
DEVICE bool operator==(Text a, Text b) { return a.size == b.size && holds_at(a, 0, b); }

DEVICE bool operator<=(Text a, Text b) {
    const i64 shared = lesser(a.size, b.size), same = common_prefix(a.data, b.data, shared);
    return same < shared ? a.data[same] < b.data[same] : a.size <= b.size;
}

// The position of `value` in the ascending array at `sorted`, or -1.
template <class T> DEVICE i64 position_in(T value, u64 sorted, i64 count) {
    const T* members = reinterpret_cast<const T*>(sorted);
    const i64 position = last_not_above(members, count, value);
    return count && members[position] == value ? position : -1;
}

DEVICE i64 position_in(Text value, u64 data, u64 offsets, i64 count) {
    i64 low = 0;
    for (i64 left = count; left > 1; left -= left / 2)
        if (load_text(data, offsets, 0, low + left / 2) <= value) low += left / 2;
    return count && load_text(data, offsets, 0, low) == value ? low : -1;
}

DEVICE i64 number_at(u64 numbers, i64 position) { return position < 0 ? -1 : load<i64>(numbers, position); }
