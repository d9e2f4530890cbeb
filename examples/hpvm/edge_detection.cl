// The GPU stages of edge_detection.c. As in HPVM's output, each pointer is followed by its size.
// Pixels are integers, so every device gives the same result.

int pixel(global const int *image, int dx, int dy) {
  int width = get_global_size(0), height = get_global_size(1);
  int x = clamp((int)get_global_id(0) + dx, 0, width - 1);
  int y = clamp((int)get_global_id(1) + dy, 0, height - 1);
  return image[y * width + x];
}

size_t here(void) { return get_global_id(1) * get_global_size(0) + get_global_id(0); }

kernel void smooth(global const int *in, ulong in_bytes, global int *out, ulong out_bytes) {
  int sum = 0;
  for (int dy = -1; dy <= 1; dy++)
    for (int dx = -1; dx <= 1; dx++) sum += (2 - dx * dx) * (2 - dy * dy) * pixel(in, dx, dy);
  out[here()] = sum / 16;
}

kernel void laplacian(global const int *in, ulong in_bytes, global int *out, ulong out_bytes) {
  int around = pixel(in, -1, 0) + pixel(in, 1, 0) + pixel(in, 0, -1) + pixel(in, 0, 1);
  out[here()] = around - 4 * pixel(in, 0, 0);
}

kernel void gradient(global const int *in, ulong in_bytes, global int *out, ulong out_bytes) {
  out[here()] = abs(pixel(in, 1, 0) - pixel(in, -1, 0)) + abs(pixel(in, 0, 1) - pixel(in, 0, -1));
}

kernel void reject(global const int *crossings, ulong crossings_bytes, global const int *slope,
                   ulong slope_bytes, global int *out, ulong out_bytes, int steepest) {
  out[here()] = crossings[here()] && 2 * slope[here()] > steepest;
}
