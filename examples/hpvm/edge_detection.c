/* Finds the edges of a moving disc with a six-stage streaming graph, making the calls that HPVM's
   compiler would. Usage: edge_detection PATH/TO/edge_detection.cl

                     +-> laplacian (GPU) -> zero crossings (CPU) -+
     smooth (GPU) ---+                                            +-> reject (GPU)
                     +-> gradient (GPU) --> steepest (CPU) -------+

   Each frame has its own images, so several frames can be in the graph at once. */
#include <stdio.h>
#include <stdlib.h>

#include "hpvm-rt.h"

enum { WIDTH = 64, HEIGHT = 24, FRAMES = 16 };
enum { INPUT, SMOOTH, LAPLACIAN, CROSSINGS, GRADIENT, EDGES, IMAGES };
typedef int image[HEIGHT][WIDTH];

struct stage {
  /* Given the frame's images and the last input's value; returns the value to send on. */
  uint64_t (*run)(struct stage *, image *, uint64_t);
  const char *kernel_name;
  int images[3], image_count; /* the last is the one it writes */
  void *kernel, *frame, *last, *inputs[2], *outputs[2];
};

static uint64_t on_gpu(struct stage *stage, image *frame, uint64_t value) {
  void *devices[3];
  size_t bytes = sizeof(image);
  int count = stage->image_count, steepest = value;
  for (int i = 0; i < count; i++) {
    bool out = i == count - 1;
    devices[i] = llvm_hpvm_ocl_argument_ptr(stage->kernel, frame[stage->images[i]], 2 * i, bytes, !out, out);
    llvm_hpvm_ocl_argument_scalar(stage->kernel, &bytes, 2 * i + 1, sizeof bytes);
  }
  if (stage->inputs[1]) llvm_hpvm_ocl_argument_scalar(stage->kernel, &steepest, 2 * count, sizeof steepest);
  llvm_hpvm_ocl_executeNode(stage->kernel, 2, NULL, (size_t[]){WIDTH, HEIGHT});
  llvm_hpvm_ocl_wait(stage->kernel);
  for (int i = 0; i < count; i++) llvm_hpvm_ocl_free(devices[i]);
  return value;
}

static int pixel(image picture, int x, int y) {
  x = x < 0 ? 0 : x < WIDTH ? x : WIDTH - 1;
  y = y < 0 ? 0 : y < HEIGHT ? y : HEIGHT - 1;
  return picture[y][x];
}

static int crosses_zero(image laplacian, int x, int y) {
  return laplacian[y][x] < 0 && (pixel(laplacian, x - 1, y) > 0 || pixel(laplacian, x + 1, y) > 0 ||
                                 pixel(laplacian, x, y - 1) > 0 || pixel(laplacian, x, y + 1) > 0);
}

/* A CPU node with an instance for each pixel. */
static uint64_t zero_crossings(struct stage *stage, image *frame, uint64_t value) {
  (void)stage;
  for (int x = 0; x < WIDTH; x++)
    for (int y = 0; y < HEIGHT; y++) {
      llvm_hpvm_cpu_dstack_push(2, WIDTH, x, HEIGHT, y, 0, 0);
      llvm_hpvm_cpu_argument_ptr(frame[LAPLACIAN], sizeof(image));
      frame[CROSSINGS][y][x] = crosses_zero(frame[LAPLACIAN], x, y);
      llvm_hpvm_cpu_dstack_pop();
    }
  return value;
}

static int maximum(image picture) {
  int most = 0;
  for (int i = 0; i < WIDTH * HEIGHT; i++)
    if (picture[i / WIDTH][i % WIDTH] > most) most = picture[i / WIDTH][i % WIDTH];
  return most;
}

static uint64_t steepest(struct stage *stage, image *frame, uint64_t value) {
  (void)stage, (void)value;
  return maximum(llvm_hpvm_cpu_argument_ptr(frame[GRADIENT], sizeof(image)));
}

static struct stage stages[] = {
    {.run = on_gpu, .kernel_name = "smooth", .images = {INPUT, SMOOTH}, .image_count = 2},
    {.run = on_gpu, .kernel_name = "laplacian", .images = {SMOOTH, LAPLACIAN}, .image_count = 2},
    {.run = on_gpu, .kernel_name = "gradient", .images = {SMOOTH, GRADIENT}, .image_count = 2},
    {.run = zero_crossings},
    {.run = steepest},
    {.run = on_gpu, .kernel_name = "reject", .images = {CROSSINGS, GRADIENT, EDGES}, .image_count = 3},
};
enum { STAGES = sizeof stages / sizeof *stages };

static void *run_stage(void *argument) {
  struct stage *stage = argument;
  while (!llvm_hpvm_bufferPop(stage->last)) {
    image *frame = (image *)llvm_hpvm_bufferPop(stage->frame);
    uint64_t value = 0;
    for (int i = 0; i < 2 && stage->inputs[i]; i++) value = llvm_hpvm_bufferPop(stage->inputs[i]);
    value = stage->run(stage, frame, value);
    for (int i = 0; i < 2 && stage->outputs[i]; i++) llvm_hpvm_bufferPush(stage->outputs[i], value);
  }
  return NULL;
}

static void set_up(void *arguments, void *graph) {
  static const struct {
    int from, output, to, input;
  } edges[] = {{0, 0, 1, 0}, {0, 1, 2, 0}, {1, 0, 3, 0}, {2, 0, 4, 0}, {3, 0, 5, 0}, {4, 0, 5, 1}};
  (void)arguments;
  for (size_t i = 0; i < sizeof edges / sizeof *edges; i++)
    stages[edges[i].from].outputs[edges[i].output] = stages[edges[i].to].inputs[edges[i].input] =
        llvm_hpvm_createEdgeBuffer(graph, sizeof(int));
  stages[STAGES - 1].outputs[0] = llvm_hpvm_createBindOutBuffer(graph, sizeof(int));
  for (int i = 0; i < STAGES; i++) {
    stages[i].frame = llvm_hpvm_createBindInBuffer(graph, sizeof(image *), 0);
    stages[i].last = llvm_hpvm_createLastInputBuffer(graph, 8);
  }
  for (int i = 0; i < STAGES; i++) llvm_hpvm_createThread(graph, run_stage, &stages[i]);
}

#define EACH_PIXEL for (int y = 0; y < HEIGHT; y++) for (int x = 0; x < WIDTH; x++)

/* The same computation in plain C. */
static bool is_right(image *frame, int reported_steepest) {
  image smooth = {{0}}, laplacian, slope;
  EACH_PIXEL {
    for (int dy = -1; dy <= 1; dy++)
      for (int dx = -1; dx <= 1; dx++)
        smooth[y][x] += (2 - dx * dx) * (2 - dy * dy) * pixel(frame[INPUT], x + dx, y + dy);
    smooth[y][x] /= 16;
  }
  EACH_PIXEL {
    int left = pixel(smooth, x - 1, y), right = pixel(smooth, x + 1, y);
    int up = pixel(smooth, x, y - 1), down = pixel(smooth, x, y + 1);
    laplacian[y][x] = left + right + up + down - 4 * smooth[y][x];
    slope[y][x] = abs(right - left) + abs(down - up);
  }
  int most = maximum(slope);
  EACH_PIXEL if (frame[EDGES][y][x] != (crosses_zero(laplacian, x, y) && 2 * slope[y][x] > most)) return false;
  return reported_steepest == most;
}

int main(int count, char **arguments) {
  static image frames[FRAMES][IMAGES];
  if (count != 2) {
    fprintf(stderr, "usage: %s PATH/TO/edge_detection.cl\n", arguments[0]);
    return 2;
  }
  llvm_hpvm_ocl_initContext(hpvm_GPU_TARGET);
  for (int i = 0; i < STAGES; i++)
    if (stages[i].kernel_name) stages[i].kernel = llvm_hpvm_ocl_launch(arguments[1], stages[i].kernel_name);

  void *graph = llvm_hpvm_streamLaunch(set_up, NULL);
  for (int f = 0; f < FRAMES; f++) {
    image *frame = frames[f];
    for (int i = 0; i < IMAGES; i++) llvm_hpvm_track_mem(frame[i], sizeof(image));
    EACH_PIXEL {
      int dx = x - 2 * f - 2, dy = 2 * y - HEIGHT, noise = (x * 7 + y * 13 + f) % 16;
      frame[INPUT][y][x] = (dx * dx + dy * dy < 330 ? 200 : 40) + noise;
    }
    llvm_hpvm_streamPush(graph, &frame);
  }
  int right = 0;
  for (int f = 0; f < FRAMES; f++) {
    int *result = llvm_hpvm_streamPop(graph);
    llvm_hpvm_request_mem(frames[f][EDGES], sizeof(image));
    right += is_right(frames[f], *result);
    free(result);
    for (int i = 0; i < IMAGES; i++) llvm_hpvm_untrack_mem(frames[f][i]);
  }
  llvm_hpvm_streamWait(graph);

  /* HPVM's runtime prints a timer report for each handle that is cleared. */
  for (int i = 0; i < STAGES; i++)
    if (stages[i].kernel) llvm_hpvm_ocl_clearContext(stages[i].kernel);
  EACH_PIXEL printf("%c%s", frames[FRAMES - 1][EDGES][y][x] ? '#' : '.', x == WIDTH - 1 ? "\n" : "");
  printf("%d of %d frames match a plain C computation\n", right, FRAMES);
  return right != FRAMES;
}
