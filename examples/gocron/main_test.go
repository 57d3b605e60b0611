package main

import (
	"context"
	"errors"
	"maps"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func TestThreeHostsRunTenTicksOnceEach(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), 10500*time.Millisecond)
		defer cancel()
		var mu sync.Mutex
		runs := map[int]int{}
		report := func(_ context.Context, tick time.Time) error {
			mu.Lock()
			defer mu.Unlock()
			second := int(tick.Sub(start) / time.Second)
			if runs[second]++; second == 7 && runs[second] == 1 {
				return errors.New("this run fails, and another host takes over")
			}
			return nil
		}
		var hosts sync.WaitGroup
		for _, late := range []time.Duration{0, 300 * time.Millisecond, 2600 * time.Millisecond} {
			hosts.Go(func() {
				time.Sleep(late)
				if err := host(ctx, "mem://test", report); err != nil {
					t.Error(err)
				}
			})
		}
		hosts.Wait()
		if want := map[int]int{1: 1, 2: 1, 3: 1, 4: 1, 5: 1, 6: 1, 7: 2, 8: 1, 9: 1, 10: 1}; !maps.Equal(runs, want) {
			t.Errorf("the runs of each tick are %v, want %v", runs, want)
		}
	})
}
