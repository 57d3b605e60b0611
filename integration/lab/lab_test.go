package lab

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/dlock/dlock"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const root = "../.."

func published(t *testing.T) *Results {
	t.Helper()
	r, err := Load(filepath.Join(root, ResultsFile))
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func TestDocsMatchResults(t *testing.T) {
	files, err := published(t).Docs(root)
	if err != nil {
		t.Fatal(err)
	}
	for path, want := range files {
		if got, err := os.ReadFile(filepath.Join(root, path)); err != nil || string(got) != want {
			t.Errorf("%s does not match %s: run `go -C integration run ./cmd/dlock-lab -render`", path, ResultsFile)
		}
	}
}

func TestPublishedResultsAreWholeAndSound(t *testing.T) {
	r := published(t)
	if err := r.Check(); err != nil {
		t.Error(err)
	}
	for _, s := range setups {
		if r.Costs[s.id].MedianMicros == 0 {
			t.Errorf("%s has no latency", s.id)
		}
		for _, f := range faults {
			if c := r.Cells[key(s, f)]; len(c.Trials) < 5 && c.NotInjected == "" && f.meaningless(s) == "" {
				t.Errorf("%s has %d trials, and no reason", key(s, f), len(c.Trials))
			}
		}
	}
}

func event(ms int64, who string, what action) Event {
	e := Event{Micros: ms * 1000, Who: who, What: what}
	if what == granted {
		e.Token = 10_000 + ms
	}
	return e
}

var (
	handedOver = history{event(-900, "A", granted), event(5000, "A", believed), event(5002, "B", granted), event(5003, "B", believed)}
	overlapped = history{event(-900, "A", granted), event(300, "B", granted), event(1300, "A", believed), event(1305, "A", told), event(1400, "B", believed)}
	neverBack  = history{event(-900, "A", granted), event(3600, "A", believed), event(3605, "A", told)}
)

func TestHistory(t *testing.T) {
	for name, tc := range map[string]struct {
		history
		overlapMillis, outageMillis int64
		endless                     bool
	}{
		"handed over": {handedOver, 0, 2, false},
		"overlapped":  {overlapped, 1000, 300, false},
		"told first":  {append(history{event(4000, "B", granted), event(4100, "B", believed)}, neverBack...), 0, 4000, false},
		"never told":  {history{event(-900, "A", granted), event(2000, "B", granted), event(7000, "A", believed), event(7001, "B", believed)}, 5000, 0, true},
		"grant late":  {history{event(4000, "B", granted), event(9000, "B", believed), event(9001, "A", granted)}, 0, 4000, false},
		"frozen past its check": {history{
			event(-900, "A", granted), event(1, "A", checked), event(2, "A", believed), event(4000, "B", granted),
			event(5000, "A", wrote), event(5001, "A", told), event(5100, "B", believed),
		}, 1000, 4000, false},
	} {
		if got := tc.overlap().length(); got.Milliseconds() != tc.overlapMillis {
			t.Errorf("%s: overlap is %v", name, got)
		}
		if got := tc.outage(); got.Milliseconds() != tc.outageMillis {
			t.Errorf("%s: outage is %v", name, got)
		}
		if got := tc.history.endless(); got != tc.endless {
			t.Errorf("%s: endless is %v", name, got)
		}
	}
}

func TestCheck(t *testing.T) {
	cell := func(declares dlock.Guarantees, h history, balances map[string]int) Cell {
		return Cell{Wanted: 1, Trials: []Trial{{append(history{{Who: "A", What: ready, Declares: declares}}, h...), balances}}}
	}
	fell := history{{Micros: -1, Who: "A", What: granted, Token: 2}, {Micros: 1, Who: "B", What: granted, Token: 1}}
	for _, tc := range []struct {
		key  string
		cell Cell
		want string
	}{
		{"etcd/restart", cell(dlock.Consensus, handedOver, nil), ""},
		{"redis/restart", cell(0, overlapped, map[string]int{lockAlone: -100}), ""},
		{"redis/gone", cell(0, neverBack, nil), ""},
		{"etcd/restart", cell(dlock.Consensus, overlapped, nil), "declared guarantee"},
		{"redis/cut", cell(0, handedOver, map[string]int{lockAlone: -100}), "declared guarantee"},
		{"etcd/restart", cell(dlock.Consensus, fell, nil), "higher token"},
		{"etcd/frozen", cell(dlock.Consensus, overlapped, map[string]int{fencing: -100}), "fencing"},
		{"etcd/gone", cell(dlock.Consensus, neverBack, nil), "never came back"},
		{"redis/restart", cell(0, handedOver, nil), "missed a failure"},
		{"etcd/restart", Cell{Wanted: 1, Discarded: []string{"too slow"}}, "too few trials"},
	} {
		err := (&Results{Cells: map[string]Cell{tc.key: tc.cell}}).Check()
		if (err == nil) != (tc.want == "") || err != nil && !strings.Contains(err.Error(), tc.want) {
			t.Errorf("%s: got %v, want %q", tc.key, err, tc.want)
		}
	}
}

func TestPlanNamesWhatIsWrong(t *testing.T) {
	if err := (Plan{Setups: " Redis, ETCD,", Faults: "frozen", Trials: 1, Parallel: 1}).Validate(); err != nil {
		t.Error(err)
	}
	if err := (Plan{Setups: "zk", Trials: 1, Parallel: 1}).Validate(); err == nil || !strings.Contains(err.Error(), "zookeeper") {
		t.Errorf("got %v, want the list of set-ups", err)
	}
	if (Plan{Parallel: 1}).Validate() == nil {
		t.Error("a plan with no trials was accepted")
	}
}
