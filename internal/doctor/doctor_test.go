package doctor

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dlock/dlock/backend"
)

func TestLocalBackendIsADanger(t *testing.T) {
	found := Examine(t.Context(), &backend.URL{Scheme: "mem"}, time.Minute)
	if len(found) != 1 || found[0].ID != "local" || found[0].Severity != Danger {
		t.Errorf("got %+v", found)
	}
}

func TestClampedTTLNamesItsEffect(t *testing.T) {
	u := &backend.URL{Scheme: "zookeeper", Hosts: []string{"zk:2181"}, Settings: backend.Settings{TTL: time.Minute}}
	for granted, effect := range map[time.Duration]string{time.Second: "a shorter outage", time.Hour: "for longer"} {
		if found := Examine(t.Context(), u, granted); len(found) != 1 || found[0].ID != "ttl-clamped" || !strings.Contains(found[0].Problem, effect) {
			t.Errorf("granted %v: got %+v", granted, found)
		}
	}
	// Zero is a backend that could not be opened. JSON must show [] and not null.
	for _, granted := range []time.Duration{time.Minute, 0} {
		if found := Examine(t.Context(), u, granted); found == nil || len(found) > 0 {
			t.Errorf("granted %v: got %#v", granted, found)
		}
	}
}

func TestOneProblemListsAllItsServers(t *testing.T) {
	var e exam
	e.add(Danger, "eviction", "lru", "fix", "a")
	e.add(Danger, "eviction", "lfu", "fix", "b")
	e.add(Danger, "eviction", "lru", "fix", "c")
	if len(e.findings) != 2 || !slices.Equal(e.findings[0].Servers, []string{"a", "c"}) {
		t.Errorf("got %+v", e.findings)
	}
}

func TestSilentServersCostOneTimeLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var e exam
		start := time.Now()
		answers := askAll(t.Context(), &e, "INFO", []string{"silent1", "up1", "refuses", "silent2", "up2"}, func(ctx context.Context, addr string) (string, error) {
			switch {
			case addr == "refuses":
				return "", errors.New("no permission")
			case strings.HasPrefix(addr, "silent"):
				<-ctx.Done()
			}
			if strings.HasPrefix(addr, "up") {
				return addr, nil
			}
			return "", ctx.Err()
		})
		if took := time.Since(start); took != answerTime || !slices.Equal(answers, []string{"up1", "up2"}) {
			t.Errorf("got %q after %v", answers, took)
		}
		if f := e.findings; len(f) != 2 || f[0].ID != "unchecked" || !slices.Equal(f[0].Servers, []string{"silent1", "silent2"}) || !strings.Contains(f[1].Problem, "no permission") {
			t.Errorf("got %+v", f)
		}
	})
}
