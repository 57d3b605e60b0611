package dlock_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dlock/dlock"
)

func (w world) record(name, want string) {
	w.Helper()
	r, err := w.rival.Get(w.Context(), name)
	if w.must(err); string(r.Value) != want {
		w.Fatalf("the record is %q, want %q", r.Value, want)
	}
}

func TestAPutThatTheStoreRefusesEndsTheLease(t *testing.T) {
	inWorld(t, func(w world) {
		stale := w.lock(w.client.Mutex("a"))
		w.must(w.rival.ForceBreak(w.Context(), "a"))
		next := w.lock(w.rival.Mutex("a"))
		w.must(next.Put(w.Context(), []byte("next"), time.Hour))

		w.is(stale.Put(w.Context(), []byte("stale"), time.Hour), dlock.ErrLost)
		w.is(context.Cause(stale.Context()), dlock.ErrLost)
		w.record("a", "next")
	})
}

func TestAPutThatIsLateCannotUndoTheNextOfItsHold(t *testing.T) {
	inWorld(t, func(w world) {
		lease := w.lock(w.client.Mutex("a"))
		late := make(chan func(), 1)
		w.link.inject(func(_ context.Context, apply func()) error {
			w.link.inject(nil, "Put")
			late <- apply
			return errDown
		}, "Put")
		w.must(lease.Put(w.Context(), []byte("first"), time.Hour))
		w.must(lease.Put(w.Context(), []byte("second"), time.Hour))
		(<-late)()
		w.record("a", "second")
	})
}

func TestACohortDoesNotPassOnAGrantWithAnUnansweredPut(t *testing.T) {
	inWorld(t, func(w world) {
		m := w.client.Mutex("a", dlock.Cohort(4))
		first := w.lock(m)
		tokens := make(chan int64)
		go func() { tokens <- w.lock(m).Token() }()
		w.link.inject(refuse, "Put")
		w.is(first.Put(w.Context(), nil, time.Hour), dlock.ErrUnavailable)
		w.must(first.Unlock())
		if token := <-tokens; token <= first.Token() {
			w.Fatalf("the next turn has the token %d, under which the Put could still land", token)
		}
	})
}

func TestABadPutSendsNothing(t *testing.T) {
	inWorld(t, func(w world) {
		ctx := w.Context()
		lease, reader := w.lock(w.client.Mutex("a")), w.lock(w.client.RWMutex("b").RLocker())
		w.says(lease.Put(ctx, make([]byte, 256<<10+1), time.Hour), "at most 262144 bytes")
		w.says(lease.Put(ctx, nil, -time.Second), "-1s")
		w.is(reader.Put(ctx, nil, time.Hour), errors.ErrUnsupported)
		w.must(lease.Unlock())
		w.is(lease.Put(ctx, nil, time.Hour), dlock.ErrLost)
		if synctest.Wait(); w.link.count("Put") > 0 {
			w.Fatal("a Put was sent")
		}
	})
}
