// Copies that swap two dimensions, a square block in registers at a time.

// The lanes of `a` and `b` in turns, from lane FROM on
template <int FROM, class Vector, int... LANE> INLINE Vector zipped(Vector a, Vector b) {
    constexpr int SIDE = sizeof...(LANE);
#ifdef __clang__
    return __builtin_shufflevector(a, b, (FROM + LANE / 2 + LANE % 2 * SIDE)...);
#else
    return __builtin_shuffle(a, b, decltype(a == b){(FROM + LANE / 2 + LANE % 2 * SIDE)...});
#endif
}

template <class T, int... LANE> INLINE void transpose_block(const T* from, long from_row, T* to, long to_row) {
    constexpr int SIDE = sizeof...(LANE);
    typedef T Vector __attribute__((vector_size(SIDE * sizeof(T)), aligned(sizeof(T))));
    Vector rows[SIDE] = {*(const Vector*)(from + LANE * from_row)...};
#pragma GCC unroll 4
    for (int round = 1; round < SIDE; round *= 2) {
        Vector next[SIDE] = {zipped<LANE % 2 * SIDE / 2, Vector, LANE...>(rows[LANE / 2], rows[LANE / 2 + SIDE / 2])...};
        ((rows[LANE] = next[LANE]), ...);
    }
    ((*(Vector*)(to + LANE * to_row) = rows[LANE]), ...);
}

// `rows` and `columns` are those of `from`. The last blocks start early, so that they are whole.
template <int MOST, class T>
OUTLINE void transpose(long rows, long columns, const T* from, long from_row, T* to, long to_row) {
    constexpr long SIDE = MOST == 8 && 8 * sizeof(T) <= VECTOR_BYTES ? 8 : 4;
    if (rows < SIDE || columns < SIDE) {
        for (long j = 0; j < columns; ++j)
            for (long i = 0; i < rows; ++i) to[j * to_row + i] = from[i * from_row + j];
        return;
    }
    constexpr long BAND = 32;  // columns, so that both sides use whole lines of the cache
    for (long band = 0; band < columns; band += BAND)
        for (long row = 0; row < rows; row += SIDE)
            for (long column = band; column < lesser(band + BAND, columns); column += SIDE) {
                const long i = lesser(row, rows - SIDE), j = lesser(column, columns - SIDE);
                if constexpr (SIDE == 8)
                    transpose_block<T, 0, 1, 2, 3, 4, 5, 6, 7>(from + i * from_row + j, from_row, to + j * to_row + i, to_row);
                else
                    transpose_block<T, 0, 1, 2, 3>(from + i * from_row + j, from_row, to + j * to_row + i, to_row);
            }
}
