/* One shared extent in three processes, by the orders of docs/shared_sleep.md. Each atomic step is one
 * lock call, one store or one packet, and a process can be killed between any two.
 *
 * A value stands for the contents. The model checks that a process that is awake always has the last
 * value written, unless a loss was counted, and that none is counted while a sleeper lives that the
 * waker has waited for. -DBREAK=n drops one rule. */

#define N 3
#define NONE 255
#define EDITIONS 3

mtype = {resident, saved, restored};
mtype phase = resident;
byte edition, memory[EDITIONS], backup, truth, kills;
bool lost;

/* The locks, which a death releases. `has` is the edition of a process's backing. */
bool alive[N] = true, awake[N] = true, asleep[N];
byte worker = NONE, has[N];

#define NOBODY_AWAKE (!awake[0] && !awake[1] && !awake[2])
#define PRESENT(p) (alive[p] && has[p] == edition && phase != saved)
#define FOLLOWED(p) (!alive[p] || !asleep[p] || has[p] == edition)
#define STEP(guard) atomic { if :: !alive[me] -> goto dead :: alive[me] && (guard) ->
#define END fi }

proctype follower(byte me) {
end:
  do
  :: atomic { alive[me] && asleep[me] && has[me] != NONE && !PRESENT(me) && worker != me -> has[me] = NONE }
  :: atomic { alive[me] && asleep[me] && !PRESENT(me) && worker != me && (PRESENT(0) || PRESENT(1) || PRESENT(2)) -> has[me] = edition }
  od
}

proctype program(byte me) {
is_awake:
  if
  :: STEP(true) assert(lost || (phase != saved && memory[has[me]] == truth)) END;
     STEP(true) truth = 1 - truth; memory[has[me]] = truth END;
     goto is_awake
  :: STEP(true) asleep[me] = true; has[me] = (BREAK == 1 -> NONE : has[me]) END;
     STEP(true) awake[me] = false END
  fi;

end_asleep:
  if
  :: /* The last step of a wake. */
     STEP(worker == NONE && has[me] != NONE) awake[me] = true END;
     if
     :: STEP(PRESENT(me) || (BREAK == 2 && has[me] != NONE)) skip END
     :: STEP(!PRESENT(me)) awake[me] = false; goto end_asleep END
     fi;
waking:
     STEP(phase != restored || BREAK == 3 || (FOLLOWED(0) && FOLLOWED(1) && FOLLOWED(2))) phase = resident END;
     STEP(true) asleep[me] = false END;
     goto is_awake
  :: STEP(worker == NONE && (NOBODY_AWAKE || BREAK == 4)) worker = me END;
     if
     :: /* Recover. */
        STEP(phase != saved && !PRESENT(0) && !PRESENT(1) && !PRESENT(2))
          lost = lost || phase == resident; assert(!lost); phase = saved END
     :: /* Nobody has had it since the restore, so there is nothing to copy. */
        STEP(phase == restored) phase = saved END
     :: /* Save. */
        STEP(PRESENT(me) && phase == resident) phase = (BREAK == 5 -> saved : resident) END;
        STEP(true) backup = NONE END;
        STEP(true) backup = memory[has[me]] END;
        STEP(true) phase = saved END
     :: /* Restore. */
        STEP(phase == saved && edition + 1 < EDITIONS) has[me] = edition + 1; memory[has[me]] = backup END;
        STEP(true) edition++; phase = restored END;
        STEP(true) awake[me] = true; worker = NONE END;
        goto waking
     :: STEP(true) skip END
     fi;
     STEP(true) worker = NONE END;
     goto end_asleep
  fi;
dead:
  skip
}

init {
  byte p;
  atomic { for (p : 0 .. N - 1) { run program(p); run follower(p) } }
end:
  do
  :: atomic {
       kills < N - 1 -> select(p : 0 .. N - 1);
       kills++; alive[p] = false; awake[p] = false; asleep[p] = false;
       worker = (worker == p -> NONE : worker); p = 0
     }
  od
}
