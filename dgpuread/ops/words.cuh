// Signed integers of several 64-bit words, for exact sums and for converting decimals. Arithmetic wraps at N words.
#include "cuda/common.cuh"

constexpr int MAX_SUM_WORDS = 5;  // the four words of a decimal256, and one for the carries of its sum

// Two's complement, with the least significant word first.
template <int N> struct Words {
    u64 at[N];
};

template <int N> DEVICE bool is_negative(const Words<N>& value) { return i64(value.at[N - 1]) < 0; }

// Reads an integer of `count` words and sign-extends it.
template <int N> DEVICE Words<N> load_words(const u64* words, int count) {
    Words<N> value;
#pragma unroll
    for (int i = 0; i < N; ++i) value.at[i] = i < count ? words[i] : i64(words[count - 1]) >> 63;
    return value;
}

template <int N> DEVICE Words<N> add(Words<N> a, const Words<N>& b) {
    u128 sum = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
        sum = (sum >> 64) + a.at[i] + b.at[i];
        a.at[i] = sum;
    }
    return a;
}

template <int N> DEVICE Words<N> negate(Words<N> value) {
#pragma unroll
    for (int i = 0; i < N; ++i) value.at[i] = ~value.at[i];
    return add(value, Words<N>{{1}});
}

template <int N> DEVICE Words<N> subtract(const Words<N>& a, const Words<N>& b) { return add(a, negate(b)); }

template <int N> DEVICE Words<N> multiply(const Words<N>& a, const Words<N>& b) {
    Words<N> product = {};
#pragma unroll
    for (int i = 0; i < N; ++i) {
        u128 sum = 0;
#pragma unroll
        for (int j = 0; i + j < N; ++j) {
            sum = (sum >> 64) + u128(a.at[i]) * b.at[j] + product.at[i + j];
            product.at[i + j] = sum;
        }
    }
    return product;
}

// The nearest double, with ties to even.
template <int N> DEVICE double to_double(const Words<N>& value) {
    const Words<N> magnitude = is_negative(value) ? negate(value) : value;
    // `high` is the most significant word that is not zero, `low` is the one after it, and `rest` ORs the others.
    u64 high = 0, low = 0, rest = 0, previous = 0, before_previous = 0;
    int exponent = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
        if (magnitude.at[i]) {
            high = magnitude.at[i];
            low = previous;
            rest = before_previous;
            exponent = 64 * i;
        }
        before_previous |= previous;
        previous = magnitude.at[i];
    }
    if (!high) return 0;
    // Keep the leading 64 bits. The last of them also records whether any later bit is set, which breaks a false tie.
    const int shift = __clzll(high);
    const u64 leading = shift ? high << shift | low >> (64 - shift) : high;
    const bool inexact = rest || low << shift;
    const double result = ldexp(double(leading | inexact), exponent - shift);
    return is_negative(value) ? -result : result;
}

// It wraps like any other result, so it is zero from 64 * N on.
template <int N> DEVICE Words<N> power_of_two(int exponent) {
    Words<N> power;
#pragma unroll
    for (int i = 0; i < N; ++i) power.at[i] = i == exponent / 64 ? 1ull << exponent % 64 : 0;
    return power;
}

// The double that is nearest to dividend / divisor. The divisor is positive, and its top 8 bits are zero.
// A division of doubles gives the leading 56 bits almost exactly, and the exact remainder corrects them. That remainder
// is small, so it is right even where the products that it is the difference of have wrapped.
template <int N> DEVICE double nearest_quotient(Words<N> dividend, Words<N> divisor) {
    constexpr double EXACT_BELOW = 1ull << 53;
    const double above = to_double(dividend), below = to_double(divisor), estimate = above / below;
    if (above == 0 || (fabs(above) < EXACT_BELOW && below < EXACT_BELOW)) return estimate;
    const int shift = 55 - ilogb(estimate);
    u64 leading = u64(ldexp(fabs(estimate), shift));
    dividend = multiply(above < 0 ? negate(dividend) : dividend, power_of_two<N>(greater(shift, 0)));
    divisor = multiply(divisor, power_of_two<N>(greater(-shift, 0)));
    Words<N> rest = subtract(dividend, multiply(divisor, Words<N>{{leading}}));
    for (; is_negative(rest); --leading) rest = add(rest, divisor);
    for (; !is_negative(subtract(rest, divisor)); ++leading) rest = subtract(rest, divisor);
    const bool inexact = is_negative(negate(rest));  // This breaks a false tie, as in `to_double`.
    return copysign(ldexp(double(leading | inexact), -shift), estimate);
}
