// Turns the exact states of groups into sums, means and variances. This is the only step that rounds or overflows.
//
// A thread owns one group of one result, and a warp owns one word of its validity bitmap. Overflow flags start as
// zeros and change only by atomicOr.
#include "ops/group/digits.cuh"
#include "ops/words.cuh"

constexpr int THREADS = 256;
constexpr int TOTAL_WORDS = 3;     // for a high sum of two words, shifted up by one digit
constexpr int VARIANCE_WORDS = 7;  // for the square of such a total, and a sign
constexpr u64 INFINITY_BITS = 0x7FFull << 52;
constexpr u64 NAN_BITS = 0xFFFull << 51;

enum Formula : i32 { INTEGER_SUM, INTEGER_MEAN, TIME_MEAN, FLOAT_SUM, FLOAT_MEAN, VARIANCE, STANDARD_DEVIATION };

struct Result {
    const u64* states;
    const i64* counts;  // null for a sum
    void* data;
    u32* validity;      // null for a sum
    u64 lowest[MAX_SUM_WORDS];  // the range that an INTEGER_SUM must lie in
    u64 highest[MAX_SUM_WORDS];
    double divisor;     // 10^scale for a decimal column, and otherwise 1
    u64 unit[MAX_SUM_WORDS];  // the same as an integer, with the scale kept between 0 and 76
    i64 ddof;
    Formula formula;
    i32 state_words;
    i32 width;          // of an output value, in bytes
    bool of_floats;     // whether the aggregated column holds floats
};

DEVICE int digit_bits(const Result& result) { return result.of_floats ? FLOAT_DIGIT_BITS : INTEGER_DIGIT_BITS; }

// The power of two that a state's low digits stand for.
DEVICE int low_exponent(const Result& result, const u64* state) {
    return (result.of_floats ? LEVEL_0_EXPONENT : 0) + digit_bits(result) * (top_level(*state) - 1);
}

// Returns high * 2^digit_bits + low.
template <int N> DEVICE Words<N> join_digits(const Result& result, const Words<N>& high, const Words<N>& low) {
    const u128 base = u128(1) << digit_bits(result);
    return add(multiply(high, Words<N>{{u64(base), u64(base >> 64)}}), low);
}

template <int N> DEVICE Words<N> total_of(const Result& result, const u64* state) {
    return join_digits(result, load_words<N>(state + HIGH, 2), load_words<N>(state + LOW, 2));
}

// The sum divided by `count`. Scaling comes last, so a mean stays finite where the sum would not.
DEVICE double float_mean(const Result& result, const u64* state, i64 count) {
    const bool positive = *state >> POSITIVE_INFINITY_BIT & 1, negative = *state >> NEGATIVE_INFINITY_BIT & 1;
    if (positive && negative) return __longlong_as_double(NAN_BITS);
    if (positive || negative) return __longlong_as_double(INFINITY_BITS | u64(negative) << 63);
    return ldexp(to_double(total_of<TOTAL_WORDS>(result, state)) / count, low_exponent(result, state));
}

// The variance or its root, from (count * sum(x^2) - sum(x)^2) / (count * (count - ddof)).
DEVICE double spread(const Result& result, const u64* state, i64 count) {
    if (*state >> POSITIVE_INFINITY_BIT) return __longlong_as_double(NAN_BITS);
    using Wide = Words<VARIANCE_WORDS>;
    const auto products = [&](int offset) { return load_words<VARIANCE_WORDS>(state + offset, 3); };
    const Wide total = total_of<VARIANCE_WORDS>(result, state);
    const Wide upper_squares = join_digits(result, products(HIGH_HIGH), add(products(HIGH_LOW), products(HIGH_LOW)));
    const Wide squares = join_digits(result, upper_squares, products(LOW_LOW));
    const Wide numerator = subtract(multiply(squares, Wide{{u64(count)}}), multiply(total, total));
    const double variance = to_double(numerator) / (double(count) * double(count - result.ddof));
    const int exponent = low_exponent(result, state);
    if (result.formula == VARIANCE) return ldexp(variance, 2 * exponent) / (result.divisor * result.divisor);
    return ldexp(sqrt(variance), exponent) / result.divisor;
}

// Returns whether the sum fits the output's type.
DEVICE bool write_integer_sum(const Result& result, const u64* state, i64 group) {
    const Words<MAX_SUM_WORDS> sum = load_words<MAX_SUM_WORDS>(state, result.state_words);
    const int words = result.width / 8;
#pragma unroll
    for (int i = 0; i < MAX_SUM_WORDS; ++i)
        if (i < words) static_cast<u64*>(result.data)[group * words + i] = sum.at[i];
    return !is_negative(subtract(sum, load_words<MAX_SUM_WORDS>(result.lowest, MAX_SUM_WORDS))) &&
           !is_negative(subtract(load_words<MAX_SUM_WORDS>(result.highest, MAX_SUM_WORDS), sum));
}

// It rounds once, as a cast does, so that the mean of equal decimals compares equal to them.
DEVICE double integer_mean(const Result& result, const u64* state, i64 count) {
    using Wide = Words<MAX_SUM_WORDS>;
    const Wide sum = load_words<MAX_SUM_WORDS>(state, result.state_words);
    const Wide unit = load_words<MAX_SUM_WORDS>(result.unit, MAX_SUM_WORDS);
    return nearest_quotient(sum, multiply(unit, Wide{{u64(count)}})) / (result.divisor / to_double(unit));
}

DEVICE double float_result(const Result& result, const u64* state, i64 count) {
    if (result.formula == INTEGER_MEAN) return integer_mean(result, state, count);
    if (result.formula == FLOAT_SUM || result.formula == FLOAT_MEAN) return float_mean(result, state, count);
    return spread(result, state, count);
}

// The grid has a row of blocks for each result, and `overflows` has a flag for each.
KERNEL(THREADS) write_results(const Result* results, i64 groups, u32* overflows) {
    const Result& result = results[blockIdx.y];
    const i64 group = global_thread();
    const i64 count = group >= groups ? 0 : result.counts ? result.counts[group] : 1;
    const bool valid = count > greater<i64>(0, result.ddof);
    const u32 validity_word = __ballot_sync(ALL_LANES, valid);
    if (group >= groups) return;
    if (result.validity && lane_id() == 0) result.validity[group / WARP] = validity_word;

    const u64* state = result.states + group * result.state_words;
    if (result.formula == INTEGER_SUM) {
        if (!write_integer_sum(result, state, group)) atomicOr(overflows + blockIdx.y, 1u);
    } else if (result.formula == TIME_MEAN) {
        const i128 sum = u128(state[1]) << 64 | state[0];
        store_index(result.data, result.width, group, valid ? i64(sum / count) : 0);
    } else {
        const double value = valid ? float_result(result, state, count) : 0;
        if (result.width == 4) static_cast<float*>(result.data)[group] = value;
        else static_cast<double*>(result.data)[group] = value;
    }
}
