/* Fits a linear model by SGD, and takes a snapshot at every step.
 *
 *   trainer RUN 120    dies after step 120
 *   trainer RUN        goes on from there, and ends with the same bits as a job that never died */

#include <ckptd/ckptd.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { STEPS = 300, FEATURES = 4 };

static const double truth[FEATURES] = {1.5, -2.0, 0.5, 3.0};

static void check(ckptd_status status) {
  if (status == CKPTD_OK) return;
  fprintf(stderr, "trainer: %s\n", ckptd_last_error());
  exit(EXIT_FAILURE);
}

/* From -1 to 1, by the Lehmer generator. */
static double next_random(int64_t* random) {
  *random = *random * 48271 % INT32_MAX;
  return 2.0 * (double)*random / INT32_MAX - 1;
}

static double train_step(double* weights, int64_t* random) {
  double input[FEATURES];
  double error = 0;
  for (int i = 0; i < FEATURES; ++i) {
    input[i] = next_random(random);
    error += (weights[i] - truth[i]) * input[i];
  }
  for (int i = 0; i < FEATURES; ++i) weights[i] -= 0.1 * error * input[i];
  return error * error;
}

int main(int argc, char** argv) {
  if (argc < 2 || argc > 3) {
    fprintf(stderr, "usage: %s RUN [STEP_TO_DIE_AFTER]\n", argv[0]);
    return 2;
  }
  const int64_t crash_after = argc == 3 ? atoll(argv[2]) : 0;
  double weights[FEATURES] = {0};
  int64_t random = 1;

  /* The state borrows the weights: each save reads them, and a restore fills them in place. */
  const int64_t shape[] = {FEATURES};
  const ckptd_tensor tensor = {
      .size = sizeof tensor, .dtype = "float64", .dimensions = 1, .shape = shape, .data = weights};
  ckptd_state* state = NULL;
  check(ckptd_state_new(&state));
  check(ckptd_state_set_tensor(state, "model/weight", &tensor));
  check(ckptd_state_set_int(state, "random", random));

  ckptd_run* run = NULL;
  ckptd_restored restored = {.size = sizeof restored};
  check(ckptd_open(argv[1], NULL, &run));
  check(ckptd_restore(run, state, NULL, &restored));
  if (restored.found) {
    check(ckptd_state_get_int(state, "random", &random));
    printf("resumed after step %" PRId64 "\n", restored.step);
  }

  for (int64_t step = restored.step + 1; step <= STEPS; ++step) {
    char metrics[64];
    snprintf(metrics, sizeof metrics, "{\"loss\": %g}", train_step(weights, &random));
    const ckptd_save_options options = {.size = sizeof options, .metrics = metrics};
    check(ckptd_state_set_int(state, "random", random));
    check(ckptd_save(run, step, state, &options, NULL));
    if (step == crash_after) _Exit(EXIT_FAILURE);
  }

  check(ckptd_finish(run, STEPS, state));
  check(ckptd_close(run));
  ckptd_state_free(state);

  printf("weights");
  for (int i = 0; i < FEATURES; ++i) printf(" %.17g", weights[i]);
  printf("\n");
  return 0;
}
