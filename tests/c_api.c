/* Calls everything in gpufetto.h. */
#include <assert.h>
#include <gpufetto.h>
#include <stdio.h>

int main(int count, char **arguments) {
  assert(count == 2 && gpufetto_register("colour=red") == -1);
  puts(gpufetto_last_error());
  assert(gpufetto_register(NULL) == 0);

  uint64_t recording = gpufetto_record(arguments[1], "");
  assert(recording != 0 && gpufetto_is_recording());
  gpufetto_range_push("step");
  gpufetto_mark("half-way");
  gpufetto_counter("depth", 3);
  gpufetto_trigger("nobody is listening");
  gpufetto_range_pop();
  assert(gpufetto_finish(recording) == 0 && gpufetto_finish(recording) == -1);
  return 0;
}
