package once_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/once"
)

func TestCallersShareOneRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, err := dlock.Open(t.Context(), "mem://")
		if err != nil {
			t.Fatal(err)
		}
		defer c.Close()
		var runs atomic.Int32
		var callers sync.WaitGroup
		for range 64 {
			callers.Go(func() {
				r, err := once.Do(t.Context(), c, "k", func(context.Context, once.Attempt) ([]byte, error) {
					runs.Add(1)
					time.Sleep(time.Minute)
					return []byte("a\nb"), nil
				})
				if err != nil || string(r.Value) != "a\nb" {
					t.Errorf("Do = %+v, %v", r, err)
				}
			})
		}
		callers.Wait()
		if runs.Load() != 1 {
			t.Errorf("the work ran %d times", runs.Load())
		}
	})
}
