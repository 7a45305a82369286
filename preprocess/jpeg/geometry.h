// What follows from a JPEG's frame and scan headers: its planes, MCUs and restart intervals.

enum { MAX_SIDE = 65500, MAX_MCU_BLOCKS = 10 };  // libjpeg's limits

typedef struct {
  int id, across, down, quantiser;
} Component;

typedef struct {
  int width, height, count;
  Component components[3];
} Frame;

typedef struct {
  int members;  // its components, a bit each
  int restart_interval;
} SequentialScan;

static int divide_up(long long value, int step) { return (value + step - 1) / step; }

// All but the pitches and planes. False if libjpeg refuses the sampling.
static int describe_picture(const Frame* frame, int stored_as_rgb, Picture* picture) {
  int most_x = 0, most_y = 0;
  for (int c = 0; c < frame->count; c++) {
    const Component* each = frame->components + c;
    if (each->across > most_x) most_x = each->across;
    if (each->down > most_y) most_y = each->down;
  }
  if (frame->width > MAX_SIDE || frame->height > MAX_SIDE || most_x > 4 || most_y > 4) return 0;
  for (int c = 0; c < frame->count; c++) {
    const Component* each = frame->components + c;
    if (!each->across || !each->down || most_x % each->across || most_y % each->down) return 0;
    picture->step_x[c] = most_x / each->across, picture->step_y[c] = most_y / each->down;
  }
  picture->width = frame->width, picture->height = frame->height;
  picture->layout = frame->count == 1 ? LAYOUT_GREY
                    : stored_as_rgb   ? LAYOUT_RGB_PLANES
                                      : LAYOUT_YCBCR_PLANES;
  return 1;
}

// Fills in what files of one size and sampling share. False if libjpeg refuses the sampling.
static int lay_out(const Frame* frame, const SequentialScan* scans, int stored_as_rgb, Jpeg* jpeg) {
  Picture picture;
  memset(&picture, 0, sizeof picture);
  if (!describe_picture(frame, stored_as_rgb, &picture)) return 0;
  for (int s = 0; s < jpeg->scans; s++) {
    const int members = scans[s].members, alone = !(members & (members - 1));
    for (int c = 0; c < 3; c++) {
      if (!(members >> c & 1)) continue;
      // Alone in a scan, a component has one block an MCU, whatever its factors.
      const int across = alone ? 1 : frame->components[c].across;
      const int down = alone ? 1 : frame->components[c].down;
      if (jpeg->mcu_blocks[s] + across * down > MAX_MCU_BLOCKS) return 0;
      jpeg->mcu_columns[s] = divide_up(frame->width, 8 * across * picture.step_x[c]);
      jpeg->mcus[s] = jpeg->mcu_columns[s] * divide_up(frame->height, 8 * down * picture.step_y[c]);
      jpeg->scan_of[c] = s, jpeg->across[c] = across, jpeg->down[c] = down;
      picture.pitch[c] = 8 * across * jpeg->mcu_columns[s];
      jpeg->work[GROUPS][c] = divide_up(jpeg->mcus[s] * across * down, GROUP_BLOCKS);
      jpeg->work[CHUNKS][c] = divide_up(jpeg->work[GROUPS][c] * GROUP_BLOCKS, CHUNK_BLOCKS);
      for (int block = 0; block < across * down; block++)
        jpeg->order[s] |= c << 2 * jpeg->mcu_blocks[s]++;
    }
    const int interval = scans[s].restart_interval;
    jpeg->interval_mcus[s] = interval && interval < jpeg->mcus[s] ? interval : jpeg->mcus[s];
    jpeg->work[INTERVALS][s] = divide_up(jpeg->mcus[s], jpeg->interval_mcus[s]);
  }
  for (int c = 1; c < 3; c++)
    picture.plane[c] = picture.plane[c - 1] + 1LL * jpeg->work[GROUPS][c - 1] * GROUP_PIXELS;
  memcpy(jpeg->picture, &picture, sizeof picture);
  return 1;
}

// An upper bound on the workspace that decoding takes.
static long long scratch_bytes(const Jpeg* jpeg) {
  long long bytes = IMAGE_SCRATCH;
  for (int i = 0; i < 3; i++)
    bytes += 1LL * jpeg->work[TILES][i] * TILE_SCRATCH + 4LL * jpeg->work[INTERVALS][i] +
             1LL * jpeg->work[GROUPS][i] * GROUP_SCRATCH;
  return bytes;
}
