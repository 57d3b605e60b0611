package dlock_test

import (
	"bytes"
	"context"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dlock/dlock"
)

func TestEventsTellTheStory(t *testing.T) {
	type key struct{}
	var events []dlock.Event
	var log bytes.Buffer
	observe := dlock.WithObserver(func(ctx context.Context, e dlock.Event) {
		if e.Kind != dlock.EventRenewalFailed && ctx.Value(key{}) == nil {
			t.Errorf("the %s event lacks its caller's values", e.Kind)
		}
		events = append(events, e)
	})
	inWorld(t, func(w world) {
		events, log = nil, bytes.Buffer{}
		first := w.lock(w.rival.Mutex("a"))
		time.AfterFunc(time.Second, func() { _ = first.Unlock() })
		lease, err := w.client.Mutex("a").Lock(context.WithValue(w.Context(), key{}, true))
		w.must(err)
		w.link.inject(refuse, "Renew")
		<-lease.Context().Done()
		w.is(lease.Unlock(), dlock.ErrLost)
		w.must(w.client.Close())

		events = slices.CompactFunc(events, func(a, b dlock.Event) bool { return a.Names == nil && b.Names == nil })
		if len(events) < 3 {
			w.Fatalf("the events are %+v", events)
		}
		wait, failure, hold := events[0], events[1], events[2]
		if wait.Kind != dlock.EventWait || wait.Duration != time.Second || wait.Token != lease.Token() || wait.Names[0] != "a" {
			w.Errorf("the wait is %+v", wait)
		}
		w.is(failure.Err, dlock.ErrUnavailable)
		if w.is(hold.Err, dlock.ErrLost); hold.Kind != dlock.EventHold || hold.Duration != ttl-grace-time.Second {
			w.Errorf("the hold is %+v", hold)
		}
		if strings.Count(log.String(), `WARN msg="dlock: hold"`) != 1 || strings.Contains(log.String(), "dlock: wait") {
			w.Errorf("want one loss and no debug lines in the log:\n%s", &log)
		}
	}, observe, dlock.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
}

func TestBadObserverCostsNoLock(t *testing.T) {
	var dropped int64
	var slowOnce bool
	inWorld(t, func(w world) {
		dropped, slowOnce = 0, true
		held := w.lock(w.client.Mutex("held"))
		for range 3000 {
			w.must(w.lock(w.client.Mutex("a")).Unlock())
		}
		w.at(0, "finished")
		time.Sleep(time.Hour)
		synctest.Wait()
		if w.must(held.Unlock()); dropped == 0 {
			w.Error("no event says that others were dropped")
		}
	}, dlock.WithObserver(func(_ context.Context, e dlock.Event) {
		if e.Dropped > 0 {
			dropped += e.Dropped
		}
		if slowOnce {
			slowOnce = false
			time.Sleep(time.Hour)
		}
		panic("observer")
	}))
}
