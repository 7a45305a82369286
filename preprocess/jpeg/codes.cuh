// Huffman codes, and the destuffed bits that hold them.

// A Huffman table as the standard defines it.
struct Codes {
  int limit[17];   // by length: the first 16-bit window that starts with a longer code
  int offset[17];  // by length: a code's symbol is symbols[code + offset]
  unsigned char symbols[256];
};

// The canonical codes from the 16 counts. False if they overflow or use a code of all ones.
__device__ bool assign_codes(const unsigned char* counts, Codes& codes, int& symbols) {
  bool sound = true;
  int code = 0;
  symbols = codes.limit[0] = codes.offset[0] = 0;
#pragma unroll
  for (int length = 1; length <= 16; ++length) {
    codes.offset[length] = symbols - code;
    symbols += counts[length - 1];
    code += counts[length - 1];
    sound &= code < 1 << length;
    codes.limit[length] = code << (16 - length);
    code *= 2;
  }
  return sound;
}

struct Code {
  int length, symbol;
};

// The code that starts the 16-bit `window`; nonsense if that is not below `codes.limit[16]`.
__device__ __forceinline__ Code find_code(const Codes& codes, int window) {
  int length = 1;
#pragma unroll
  for (int step = 8; step; step /= 2) {
    if (window >= codes.limit[length + step - 1]) length += step;
  }
  return {length, codes.symbols[((window >> (16 - length)) + codes.offset[length]) & 255]};
}

// Keeps three words in registers, so that no load but the lookup stands between one symbol and the
// next. It reads up to three words past the position.
struct BitReader {
  const unsigned* words;
  int position;  // may advance by at most 31 from one peek to the next
  int word;
  unsigned first, second, third;

  __device__ BitReader(const unsigned* words, int position)
      : words(words),
        position(position),
        word(position >> 5),
        first(words[word]),
        second(words[word + 1]),
        third(words[word + 2]) {}

  // The next 32 bits.
  __device__ unsigned peek() {
    const int before = word;
    word = position >> 5;
    if (word != before) first = second, second = third, third = words[word + 2];
    return __funnelshift_l(second, first, position);
  }
};
