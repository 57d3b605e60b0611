package conformance

import (
	"context"
	"errors"
	"regexp"
	"testing"
	"testing/synctest"
	"time"
)

func TestCheckReportsEachCase(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := toyHarness(newToyStore(writerJoinsReaders))
		h.Only = regexp.MustCompile(`Exclusion/Conflicts$|Names/Invalid$|Rule12_Wipe$`)
		results := map[string]Result{}
		err := Check(t.Context(), h, func(r Result) {
			if results[r.Name] = r; r.Done != len(results) || r.Total != 3 {
				t.Errorf("result %d of 3 says %d of %d", len(results), r.Done, r.Total)
			}
		})
		if err != nil || len(results) != 3 {
			t.Fatalf("got %v, and %+v", err, results)
		}
		if r := results["Rule01_Exclusion/Conflicts"]; r.Failures == nil || r.Calls == "" {
			t.Errorf("want a failure with its calls, got %+v", r)
		}
		if r := results["Rule11_Names/Invalid"]; r.Failures != nil || r.Skipped != "" {
			t.Errorf("want a pass, got %+v", r)
		}
		if r := results["Servers/Rule12_Wipe"]; r.Skipped == "" {
			t.Errorf("want a skip, got %+v", r)
		}
	})
}

func TestCheckStopsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newToyStore(sound)
		h := toyHarness(store)
		h.Only, h.Parallel = regexp.MustCompile(`HoldOutlastsTTL`), 1
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		began := time.Now()
		err := Check(ctx, h, func(r Result) { t.Errorf("a case that was cut short is reported: %+v", r) })
		if took := time.Since(began); !errors.Is(err, context.DeadlineExceeded) || took != time.Second {
			t.Errorf("got %v after %v, want the context's error after 1s", err, took)
		}
		if len(store.queues) != 0 {
			t.Errorf("entries remain: %v", store.queues)
		}
	})
}
