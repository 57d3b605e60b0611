package conformance

import (
	"context"
	"go/build"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/backend/memory"
)

func TestBadHarnessIsRefused(t *testing.T) {
	for want, h := range map[string]Harness{
		"needs a URL or an Open": {},
		"unknown scheme":         {URL: "nothing://"},
		"negative":               {URL: "mem://", Parallel: -1},
		"no case has a name":     {URL: "mem://", Only: regexp.MustCompile("Rule99")},
	} {
		if _, err := h.resolve(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestCaseNamesAreDistinct(t *testing.T) {
	seen := map[string]bool{}
	for _, c := range cases() {
		if seen[c.name] {
			t.Errorf("two cases are named %s", c.name)
		}
		seen[c.name] = true
	}
}

// openMemory opens clients of one store, each wrapped by dress.
func openMemory(t *testing.T, h Harness, dress func(backend.Backend) backend.Backend) Harness {
	h.Open = func(_ context.Context, c Config) (backend.Backend, error) {
		b, err := memory.New(memory.Options{Settings: c.Settings, Store: t.Name()})
		return dress(b), err
	}
	h, err := h.resolve()
	if err != nil {
		t.Fatal(err)
	}
	return h
}

// A client that goes round the proxy would pass every fault case untouched.
func TestClientMustUseTheProxy(t *testing.T) {
	h := openMemory(t, Harness{Addrs: []string{"never-dialled.invalid:1"}}, func(b backend.Backend) backend.Backend { return b })
	v := testCase{run: conflicts, side: writer}.check(t.Context(), h)
	if len(v.failures) != 1 || !strings.Contains(v.failures[0], "through the proxy") {
		t.Fatalf("got %+v", v)
	}
}

// plain has no optional interface, and declares nothing.
type plain struct{ backend.Backend }

func (p plain) Info() backend.Info { return backend.Info{Settings: p.Backend.Info().Settings} }

func TestMissingFeaturesAreSkippedWithAReason(t *testing.T) {
	h := openMemory(t, Harness{}, func(b backend.Backend) backend.Backend { return plain{b} })
	reasons := map[string]string{
		"Semaphore/": "semaphores", "Downgrade/": "Downgrade", "Break/": "inspection", "Inspect/ListsNames": "inspection",
		"Rule08_Order/GrantsFollowArrival": "FIFO", "Servers/": "hook",
		"Rule13_Records/": "does not support", "Rule13_Records/Values": "records",
		"Rule14_Watch/": "does not support", "Rule14_Watch/Names": "Watch", "Rule15_Labels/": "does not support",
	}
	for prefix, reason := range reasons {
		matching := slices.DeleteFunc(cases(), func(c testCase) bool { return !strings.HasPrefix(c.name, prefix) })
		if len(matching) == 0 {
			t.Errorf("no case starts with %s", prefix)
		}
		for _, c := range matching {
			if v := c.check(t.Context(), h); v.failures != nil || !strings.Contains(v.skipped, reason) {
				t.Errorf("%s: got %+v, want a skip that names %s", c.name, v, reason)
			}
		}
	}
}

// Whatever these tests import, the users of this package download.
func TestImportsNoServerLibrary(t *testing.T) {
	pkg, err := build.ImportDir(".", 0)
	if err != nil {
		t.Fatal(err)
	}
	for _, path := range slices.Concat(pkg.Imports, pkg.TestImports, pkg.XTestImports) {
		if strings.Contains(path, "testbed") || strings.Contains(path, "testcontainers") || strings.Contains(path, "moby") {
			t.Errorf("the package imports %s", path)
		}
	}
}
