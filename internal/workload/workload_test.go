package workload

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/dlock/dlock"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// play runs a round with two clients of url, whose faults do nothing. It
// returns the file that the history was saved in, if it was.
func play(t *testing.T, url string, minGrants int) (saved string, err error) {
	temp := t.TempDir()
	t.Setenv("TMPDIR", temp)
	synctest.Test(t, func(t *testing.T) {
		config := Config{Actions: Locking, TTL: time.Second, Pause: 100 * time.Millisecond, MinGrants: minGrants, Overtime: 5 * time.Second}
		for _, name := range []string{"A", "B"} {
			c, err := dlock.Open(t.Context(), url)
			if err != nil {
				t.Fatal(err)
			}
			defer c.Close()
			client := &Client{Name: name}
			client.Use(c)
			config.Clients = append(config.Clients, Target{Client: client, Outages: []Fault{{Name: "none", Start: func() {}}}, Heal: func() {}})
		}
		var w *Workload
		if w, err = New(config); err == nil {
			err = w.Round(t.Context(), 3*time.Second)
		}
		if err == nil && min(w.Puts, w.Gets, w.Sightings) < minGrants/2 {
			t.Errorf("a round that passed has checked too little: %+v", w.Totals)
		}
	})
	files, _ := filepath.Glob(filepath.Join(temp, "*"))
	return strings.Join(files, ""), err
}

// load returns the lines of a saved history that contain text.
func load(t *testing.T, file, text string) []string {
	data, err := os.ReadFile(file)
	if err != nil {
		t.Fatal(err)
	}
	return slices.DeleteFunc(strings.Split(string(data), "\n"), func(line string) bool { return !strings.Contains(line, text) })
}

func kindOf(err error) Kind {
	if v, _ := errors.AsType[*Violation](err); v != nil {
		return v.Kind
	}
	return ""
}

func TestSoundRoundSavesNothing(t *testing.T) {
	if saved, err := play(t, "mem://sound", 20); err != nil || saved != "" {
		t.Fatalf("got the error %v and the file %q", err, saved)
	}
}

// Each client of mem:// has a store of its own, so they do not exclude each other.
func TestViolationGivesSeedAndHistory(t *testing.T) {
	t.Setenv(SeedVar, " 42\n")
	saved, err := play(t, "mem://", 20)
	if kindOf(err) != Exclusion || !strings.Contains(err.Error(), "DLOCK_SEED=42, and the history is in "+saved) {
		t.Fatalf("got %v", err)
	}
	if !strings.Contains(err.Error(), "is granted") || len(load(t, saved, "is granted")) < 20 {
		t.Errorf("the grants are missing from the saved history, or from: %v", err)
	}
}

func TestTooLittleProgressFails(t *testing.T) {
	if saved, err := play(t, "mem://slow", 1e6); kindOf(err) != Stalled || saved == "" {
		t.Fatalf("got the error %v and the file %q", err, saved)
	}
}

func TestSeedFixesTheFaults(t *testing.T) {
	faults := func(seed string) []string {
		t.Setenv(SeedVar, seed)
		saved, _ := play(t, "mem://seeded", 1e6)
		return load(t, saved, "fault:")[:firstLapse]
	}
	if first := faults("1"); !slices.Equal(first, faults("1")) || slices.Equal(first, faults("2")) {
		t.Error("the faults do not follow the seed")
	}
}

func TestBadSeedIsRefused(t *testing.T) {
	t.Setenv(SeedVar, "lucky")
	if _, err := New(Config{}); err == nil || !strings.Contains(err.Error(), SeedVar) {
		t.Fatalf("got %v", err)
	}
}
