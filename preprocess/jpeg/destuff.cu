// Stage 1: finds where each scan ends, and copies its data without stuffed zeros, fill bytes and
// restart markers.
#include "tables.cuh"

static_assert(DESTUFF_THREADS * 16 == TILE_BYTES, "a thread owns 16 bytes");
constexpr int NOWHERE = 0x7fffffff;

struct Summary {
  int bytes, restarts, has_end, unused;
};
static_assert(sizeof(Summary) == SUMMARY_BYTES, "record.py reserves another size");

// One thread's 16 bytes of a file, with a bit for each in the masks.
struct Piece {
  int start;
  unsigned words[4];
  unsigned data, restarts;  // bytes to keep; the FF of each restart marker
  int end;                  // where in the tile the scan ends, or NOWHERE
  Scanned counts;           // of the tile: bytes to keep | restart markers << 16
};

// All threads call it. Anything after an FF that is neither stuffing, fill nor a restart marker
// ends the scan; whether it may is judged later.
__device__ __forceinline__ Piece read_piece(const Part& scan, int tile) {
  __shared__ int tile_end;
  const unsigned char* file = scan.file();
  const int first = scan.jpeg().scan_start[scan.index], last = scan.jpeg().scan_end[scan.index];
  Piece piece{(first & ~15) + tile * TILE_BYTES + 16 * (int)threadIdx.x};
  const auto bytes_before = [&](int at) { return (1u << min(max(at - piece.start, 0), 16)) - 1; };
  const auto is_ff = [&](int at) { return at >= first && file[at] == 0xFF; };

  if (threadIdx.x == 0) tile_end = NOWHERE;
  __syncthreads();
  if (piece.start < last) {
    const uint4 loaded = *(const uint4*)(file + piece.start);
    const bool after_ff = is_ff(piece.start - 1);
    piece.words[0] = loaded.x, piece.words[1] = loaded.y;
    piece.words[2] = loaded.z, piece.words[3] = loaded.w;
    unsigned ff = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned tops = ((piece.words[i] & 0x7f7f7f7f) + 0x01010101) & piece.words[i];
      ff |= (tops & 0x80808080) * 0x00204081 >> 28 << 4 * i;
    }
    const unsigned inside = bytes_before(last) & ~bytes_before(first);
    ff &= inside;
    const unsigned follows_ff = ff << 1 | after_ff;
    piece.data = inside & ~ff & ~follows_ff;
    for (; ff; ff &= ff - 1) {
      const int index = __ffs(ff) - 1, at = piece.start + index;
      const int code = at + 1 < last ? file[at + 1] : 1;
      if (code == 0 && !(follows_ff >> index & 1)) {
        piece.data |= 1u << index;
      } else if ((code & 0xF8) == 0xD0) {
        piece.restarts |= 1u << index;
      } else if (code != 0xFF) {
        atomicMin(&tile_end, at);
      }
    }
  }
  __syncthreads();
  piece.end = tile_end;
  piece.data &= bytes_before(piece.end);
  piece.restarts &= bytes_before(piece.end);
  piece.counts = sum_block(__popc(piece.data) | __popc(piece.restarts) << 16);
  return piece;
}

struct alignas(8) Description {
  int words[FEW_BYTES / 4];
};
static_assert(FEW_IMAGES * (sizeof(Jpeg) + 8 + 4 * 12) + 16 <= FEW_BYTES, "see Batch");

// A block builds one of an image's three table sets or, past those, owns a tile of a scan, and a
// thread 16 bytes. A few images are described by `few`, which is stored for the later stages.
extern "C" __global__ void __launch_bounds__(DESTUFF_THREADS)
    survey(const __grid_constant__ Batch given, const __grid_constant__ Description few) {
  Batch batch = given;
  if (batch.count <= FEW_IMAGES) {
    if (!blockIdx.x && threadIdx.x < FEW_BYTES / 4) {
      ((int*)batch.jpegs)[threadIdx.x] = few.words[threadIdx.x];
    }
    const unsigned long long shift = (unsigned long long)&few - batch.jpegs;
    batch.jpegs += shift, batch.files += shift, batch.firsts += shift;
  }
  const int tile = (int)blockIdx.x - 3 * (int)batch.count;
  if (tile < 0) return build_tables({batch, (int)blockIdx.x / 3, (int)blockIdx.x % 3});
  const Part scan = part_of(batch, TILES, tile);
  const Piece piece = read_piece(scan, tile - scan.first(TILES));
  if (threadIdx.x == 0) {
    const int total = piece.counts.total;
    ((Summary*)batch.summaries)[tile] = {total & 0xffff, total >> 16, piece.end != NOWHERE};
  }
}

// The sum over a scan's first `count` tiles. All threads call it.
__device__ __forceinline__ Summary sum_of(const Summary* tiles, int count) {
  __shared__ Summary sum;
  if (threadIdx.x == 0) sum = {};
  __syncthreads();
  Summary own = {};
  for (int i = threadIdx.x; i < count; i += DESTUFF_THREADS) {
    own.bytes += tiles[i].bytes, own.restarts += tiles[i].restarts, own.has_end |= tiles[i].has_end;
  }
  if (own.bytes) atomicAdd(&sum.bytes, own.bytes);
  if (own.restarts) atomicAdd(&sum.restarts, own.restarts);
  if (own.has_end) atomicOr(&sum.has_end, 1);
  __syncthreads();
  return sum;
}

// A block owns a tile of a scan, a thread 16 bytes of it.
extern "C" __global__ void __launch_bounds__(DESTUFF_THREADS)
    destuff(const __grid_constant__ Batch batch) {
  __shared__ unsigned packed[TILE_BYTES / 4 + 1];  // as in the target: aligned and big-endian
  const Part scan = part_of(batch, TILES, blockIdx.x);
  const Jpeg& jpeg = scan.jpeg();
  const int tile = blockIdx.x - scan.first(TILES), intervals = jpeg.work[INTERVALS][scan.index];
  const Summary earlier = sum_of((const Summary*)batch.summaries + scan.first(TILES), tile);
  if (earlier.has_end) return;
  const Piece piece = read_piece(scan, tile);

  const int offset = piece.counts.before & 0xffff, bytes = piece.counts.total & 0xffff;
  const int skew = earlier.bytes % 4;
  int next = skew + offset;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    if (piece.data >> i & 1) ((unsigned char*)packed)[next++ ^ 3] = piece.words[i / 4] >> i % 4 * 8;
  }
  int interval = earlier.restarts + (piece.counts.before >> 16);
  for (unsigned rest = piece.restarts; rest; rest &= rest - 1, ++interval) {
    const int index = __ffs(rest) - 1;
    if (interval + 1 < intervals && scan.file()[piece.start + index + 1] == 0xD0 + interval % 8) {
      const int own = __popc(piece.data & ((1u << index) - 1));
      scan.interval_ends()[interval] = 8 * (earlier.bytes + offset + own);
    } else {
      scan.flag() = 1;
    }
  }
  __syncthreads();
  // The first and the last word may be shared with other tiles.
  unsigned* target = scan.words() + earlier.bytes / 4;
  const int last_word = (skew + bytes) / 4;
  for (int i = 1 + threadIdx.x; i < last_word; i += DESTUFF_THREADS) target[i] = packed[i];
  if (threadIdx.x < (last_word ? 8 : 4)) {
    const int at = threadIdx.x % 4 + (threadIdx.x < 4 ? 0 : 4 * last_word);
    if (at >= skew && at < skew + bytes) {
      ((unsigned char*)target)[at ^ 3] = ((unsigned char*)packed)[at ^ 3];
    }
  }

  if (threadIdx.x || (piece.end == NOWHERE && tile + 1 < jpeg.work[TILES][scan.index])) return;
  // The last scan must end the image; the header parser has read on from the end of any other.
  const int last_marker = jpeg.scan_end[scan.index] - 2;
  const bool ends_well = scan.index + 1 < jpeg.scans
                             ? piece.end == last_marker
                             : piece.end <= last_marker && scan.file()[piece.end + 1] == 0xD9;
  if (!ends_well || earlier.restarts + (piece.counts.total >> 16) != intervals - 1) scan.flag() = 1;
  scan.coding().bits[scan.index] = 8 * (earlier.bytes + bytes);
  scan.interval_ends()[intervals - 1] = 8 * (earlier.bytes + bytes);
}
