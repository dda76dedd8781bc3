// Converts between decimals and doubles, with one rounding. Each function works on one row, and shares nothing.
//
// A decimal is an integer `count` over its `unit`, which is 10^scale and at most 10^76.
#include "ops/evaluate/evaluate.cuh"
#include "ops/words.cuh"

constexpr int DECIMAL_WORDS = 5;  // for a unit times the 53 bits of a double
using DecimalWords = Words<DECIMAL_WORDS>;

DEVICE DecimalWords decimal_words(i256 value) {
    return {{u64(value.low), u64(value.low >> 64), u64(value.high), u64(value.high >> 64), u64(i128(value.high) >> 127)}};
}

DEVICE double decimal_to_float(i256 count, i256 unit) { return nearest_quotient(decimal_words(count), decimal_words(unit)); }

// value / 2^bits, for a positive `bits`. The value is not negative, and a tie goes to the even quotient.
DEVICE DecimalWords rounded_shift(DecimalWords value, int bits) {
    value = add(value, power_of_two<DECIMAL_WORDS>(bits - 1));
    u64 dropped = 0;
    while (bits) {
        const int step = lesser(bits, 63);
        dropped |= value.at[0] << (64 - step);
#pragma unroll
        for (int i = 0; i + 1 < DECIMAL_WORDS; ++i) value.at[i] = value.at[i] >> step | value.at[i + 1] << (64 - step);
        value.at[DECIMAL_WORDS - 1] >>= step;
        bits -= step;
    }
    if (!dropped) value.at[0] &= ~1ull;
    return value;
}

// Fails only where the count is beyond every decimal. The caller checks the range of its own type.
DEVICE i256 float_to_decimal(double value, i256 unit, bool& fails) {
    const double estimate = fabs(value) * to_double(unit);
    fails = !(estimate < 2e76);
    if (fails || estimate < 0.25) return i128(0);
    const int exponent = ilogb(value) - 52;
    DecimalWords count = multiply(decimal_words(unit), DecimalWords{{u64(ldexp(fabs(value), -exponent))}});
    count = exponent < 0 ? rounded_shift(count, -exponent) : multiply(count, power_of_two<DECIMAL_WORDS>(exponent));
    if (value < 0) count = negate(count);
    return from_words<i256>(count.at[0], count.at[1], count.at[2], count.at[3]);
}
