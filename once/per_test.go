package once_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/once"
)

var noon = time.Date(2030, 1, 1, 12, 0, 0, 0, time.UTC)

// wantPer makes a call that succeeds. An attempt of 0 means that it must not run.
func wantPer(t *testing.T, h host, name string, tick time.Time, attempt int, opts ...once.Option) {
	t.Helper()
	got := 0
	ran, err := once.Per(t.Context(), h.Client, name, tick, func(_ context.Context, a once.Attempt) error {
		got = a.Number
		return nil
	}, opts...)
	if err != nil || got != attempt || ran != (attempt > 0) {
		t.Fatalf("Per(%v) = %v, %v, as attempt %d; want attempt %d", tick, ran, err, got, attempt)
	}
}

func failTick(t *testing.T, h host, name string, tick time.Time) {
	t.Helper()
	ran, err := once.Per(t.Context(), h.Client, name, tick, func(context.Context, once.Attempt) error { return errWork })
	wantErr(t, err, errWork)
	equal(t, "ran", ran, true)
}

func TestThreeHostsRunEachTickOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var runs [10]atomic.Int64
		var hosts sync.WaitGroup
		for _, late := range []time.Duration{0, 0, 150 * time.Minute} {
			h := newHost(t)
			hosts.Go(func() {
				time.Sleep(late)
				for i := range runs {
					_, err := once.Per(t.Context(), h.Client, "job", noon.Add(time.Duration(i)*time.Hour), func(context.Context, once.Attempt) error {
						runs[i].Add(1)
						return nil
					})
					if err != nil {
						t.Error(err)
					}
					time.Sleep(time.Hour)
				}
			})
		}
		hosts.Wait()
		for i := range runs {
			equal(t, "runs of a tick", runs[i].Load(), 1)
		}
	})
}

func TestAWaitingHostTakesOverAFailedTick(t *testing.T) {
	bubble(t, func(t *testing.T, h host) {
		go func() {
			_, _ = once.Per(t.Context(), h.Client, "job", noon, func(context.Context, once.Attempt) error {
				time.Sleep(time.Minute)
				return errWork
			})
		}()
		synctest.Wait()
		wantPer(t, newHost(t), "job", noon, 2)
	})
}

func TestATickIsAnInstantInAnyZone(t *testing.T) {
	bubble(t, func(t *testing.T, h host) {
		wantPer(t, h, "job", noon.In(time.FixedZone("", 3601)), 1)
		wantPer(t, h, "job", noon, 0)
		wantPer(t, h, "job", noon.Add(1), 1)
	})
}

func TestAYearlyTickIsRemembered(t *testing.T) {
	bubble(t, func(t *testing.T, h host) {
		wantPer(t, h, "yearly", noon, 1)
		wantPer(t, h, "brief", noon, 1, once.Keep(time.Hour))
		h = h.restartAfter(t, 366*24*time.Hour)
		wantPer(t, h, "yearly", noon, 0)
		wantPer(t, h, "brief", noon, 1)
	})
}

func TestAJobThatAlwaysFailsHasABoundedRecord(t *testing.T) {
	bubble(t, func(t *testing.T, h host) {
		for i := range 200 {
			failTick(t, h, "job", noon.Add(time.Duration(i)*time.Minute))
		}
		r, err := h.Get(t.Context(), "dlock.once.per:job")
		if err != nil || len(r.Value) > 5<<10 {
			t.Fatalf("the record has %d bytes, %v", len(r.Value), err)
		}
		wantPer(t, h, "job", noon, 2)
		wantPer(t, h, "job", noon.Add(199*time.Minute), 2)
		wantPer(t, h, "job", noon.Add(200*time.Minute), 1)
	})
}

func TestATickThatWasNotRecorded(t *testing.T) {
	bubble(t, func(t *testing.T, h host) {
		ran, err := once.Per(t.Context(), h.Client, "job", noon, func(context.Context, once.Attempt) error {
			h.link.down.Store(true)
			return nil
		})
		wantErr(t, err, once.ErrNotRecorded)
		equal(t, "ran", ran, true)
		wantPer(t, newHost(t), "job", noon, 2)
	})
}

func TestPerRefusesBadInput(t *testing.T) {
	bubble(t, func(t *testing.T, h host) {
		refuses := func(name string, tick time.Time, opts ...once.Option) {
			t.Helper()
			if ran, err := once.Per(t.Context(), h.Client, name, tick, func(context.Context, once.Attempt) error { return nil }, opts...); ran || err == nil {
				t.Errorf("Per = %v, %v; want an error", ran, err)
			}
		}
		refuses("", noon)
		refuses("job", time.Time{})
		refuses("job", time.Unix(noon.UnixMilli(), 0)) // the wrong unit, which would stop the job for good
		refuses("job", noon, once.Fingerprint([]byte("f")))
		refuses("job", noon, once.Keep(0))
	})
}

func TestTicksInAnyOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c, err := dlock.Open(t.Context(), "mem://")
		if err != nil {
			t.Fatal(err)
		}
		defer c.Close()
		done, attempts := -1, map[int]int{}
		for range 12 {
			tick, outcome := rapid.IntRange(0, 5).Draw(t, "tick"), rapid.SampledFrom([]error{errWork, errWork, nil}).Draw(t, "outcome")
			got, want := 0, 0
			if tick > done {
				attempts[tick]++
				if want = attempts[tick]; outcome == nil {
					done = tick
				}
			}
			_, _ = once.Per(t.Context(), c, "job", noon.AddDate(0, 0, tick), func(_ context.Context, a once.Attempt) error {
				got = a.Number
				return outcome
			})
			if got != want {
				t.Fatalf("tick %d ran as attempt %d, want %d", tick, got, want)
			}
		}
	})
}
