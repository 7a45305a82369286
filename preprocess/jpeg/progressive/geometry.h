// What follows from a progressive JPEG's frame and scan headers: its blocks, and its scratch.

enum { MAX_SHIFT = 13 };  // libjpeg's limit
enum { NOT_STARTED = 0xFF };
// Descriptors, and the alignment of the workspace.
enum { PROGRESSIVE_OVERHEAD = sizeof(ProgressiveJpeg) + 1024 };

// Notes what a scan adds to a component, whose coefficients are known down to the bits in `shifts`.
// False unless the scan takes them on from there, as the standard has it. `high` is its Ah.
static int continues(unsigned char shifts[64], const Scan* scan, int high) {
  if (scan->first > scan->last || scan->last > (scan->first ? 63 : 0)) return 0;
  if (scan->shift > MAX_SHIFT || (high && high != scan->shift + 1)) return 0;
  if (scan->first && (shifts[0] == NOT_STARTED || scan->members & (scan->members - 1))) return 0;
  for (int k = scan->first; k <= scan->last; k++) {
    if (shifts[k] != (high ? high : NOT_STARTED)) return 0;
    shifts[k] = scan->shift;
  }
  return 1;
}

static int is_finished(const unsigned char shifts[64]) {
  static const unsigned char zeros[64];
  return !memcmp(shifts, zeros, sizeof zeros);
}

// A scan's `interval_blocks` comes as its restart interval in MCUs. False if libjpeg refuses the
// sampling, or the scratch is too large to address.
static int lay_out_progressive(const Frame* frame, int stored_as_rgb, ProgressiveJpeg* jpeg) {
  Picture picture;
  memset(&picture, 0, sizeof picture);
  if (!describe_picture(frame, stored_as_rgb, &picture)) return 0;
  for (int c = 0; c < frame->count; c++) {
    jpeg->across[c] = frame->components[c].across, jpeg->down[c] = frame->components[c].down;
    jpeg->columns[c] = divide_up(frame->width, 8 * picture.step_x[c]);
    jpeg->rows[c] = divide_up(frame->height, 8 * picture.step_y[c]);
    picture.plane[c] = 64LL * jpeg->blocks, picture.pitch[c] = 8 * jpeg->columns[c];
    jpeg->blocks += divide_up(jpeg->columns[c] * jpeg->rows[c], GROUP_BLOCKS) * GROUP_BLOCKS;
  }
  memcpy(jpeg->picture, &picture, sizeof picture);
  jpeg->mcu_columns = divide_up(jpeg->columns[0], jpeg->across[0]);
  const int mcus = jpeg->mcu_columns * divide_up(jpeg->rows[0], jpeg->down[0]);

  long long bytes = (64LL + 8) * jpeg->blocks + jpeg->scan_count * SCAN_STATE_BYTES;
  for (int s = 0; s < jpeg->scan_count; s++) {
    Scan* scan = jpeg->scans + s;
    int mcu_blocks = 0;
    for (int c = 0; c < 3; c++) {
      if (scan->members >> c & 1) mcu_blocks += jpeg->across[c] * jpeg->down[c];
      scan->blocks = mcus * mcu_blocks;
      if (scan->members != 1 << c) continue;
      // Alone in a scan, a component has one block an MCU, whatever its factors.
      mcu_blocks = 1, scan->blocks = jpeg->columns[c] * jpeg->rows[c];
      break;
    }
    if (mcu_blocks > MAX_MCU_BLOCKS) return 0;
    const int interval = scan->interval_blocks * mcu_blocks;
    scan->interval_blocks = interval && interval < scan->blocks ? interval : scan->blocks;
    scan->scratch_at = bytes;
    bytes += 4LL * (scan->blocks + divide_up(scan->blocks, scan->interval_blocks));
    bytes += (scan->end - scan->start + SCAN_READ_AHEAD) & ~3;
  }
  jpeg->scratch_bytes = (bytes + 255) & ~255;
  return bytes < 1LL << 31;
}
