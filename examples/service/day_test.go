//go:build unix

package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"
)

const serviceEnv = "DLOCK_TEST_SERVICE"

func TestMain(m *testing.M) {
	if os.Getenv(serviceEnv) != "" {
		main()
		return
	}
	goleak.VerifyTestMain(m)
}

// A day is the service's process and the world around it.
type day struct {
	*testing.T
	ctx        context.Context // bounds the test; it is no measure of speed
	http       *http.Client
	bank       *fakeBank
	process    *exec.Cmd
	wait       func() error
	log        syncBuffer
	api, admin string

	answered sync.Map // the keys of the charges that got 201
}

func newDay(t *testing.T) *day {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	return &day{T: t, ctx: ctx, bank: newFakeBank(), http: &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}}
}

func (d *day) step(what string) { d.Helper(); d.Log(time.Now().Format("15:04:05.0"), what) }

func (d *day) must(err error) {
	d.Helper()
	if err != nil {
		d.Fatal(err)
	}
}

func (d *day) await(what string, done func() bool) {
	d.Helper()
	for !done() {
		if time.Sleep(50 * time.Millisecond); d.ctx.Err() != nil {
			d.Fatalf("timed out waiting until %s", what)
		}
	}
}

func (d *day) start(url string) {
	bank := httptest.NewServer(d.bank)
	d.process = exec.CommandContext(d.ctx, os.Args[0], "-listen=127.0.0.1:0", "-admin=127.0.0.1:0", "-bank="+bank.URL)
	d.process.Env, d.process.Stderr = append(os.Environ(), serviceEnv+"=1", "DLOCK_URL="+url), &d.log
	d.must(d.process.Start())
	d.wait = sync.OnceValue(d.process.Wait)
	d.Cleanup(func() {
		_ = d.wait() // the context has ended, and with it the process
		d.bank.finishSlow()
		if bank.Close(); d.Failed() {
			d.Logf("the service's log:\n%s", &d.log)
		}
	})
	for name, base := range map[string]*string{"api": &d.api, "admin": &d.admin} {
		listening := regexp.MustCompile(`"listening","` + name + `":"(.*?)"`)
		d.await("the service listens", func() bool { return listening.MatchString(d.log.String()) })
		*base = "http://" + listening.FindStringSubmatch(d.log.String())[1]
	}
}

// request gives a status of 0 if there was no answer.
func (d *day) request(method, url string, header http.Header) (status int, body string) {
	req, err := http.NewRequestWithContext(d.ctx, method, url, nil)
	if err != nil {
		return 0, err.Error()
	}
	req.Header = header
	resp, err := d.http.Do(req)
	if err != nil {
		return 0, err.Error()
	}
	defer resp.Body.Close()
	text, _ := io.ReadAll(resp.Body) // a metric that is cut off is waited for
	return resp.StatusCode, string(text)
}

func (d *day) post(user, key string) int {
	status, _ := d.request(http.MethodPost, d.api+"/charges?cents=1", http.Header{"X-User": {user}, "Idempotency-Key": {key}})
	if status == http.StatusCreated {
		d.answered.Store(key, true)
	}
	return status
}

func (d *day) paid() (keys []string) {
	for key := range d.answered.Range {
		keys = append(keys, key.(string))
	}
	return keys
}

const customers = 4

// startCustomers has two customers to an account. Each sends a charge twice at once,
// and both again until they succeed.
func (d *day) startCustomers() (stop func()) {
	var stopped atomic.Bool
	var all sync.WaitGroup
	for i := range customers {
		all.Go(func() {
			for n := 0; !stopped.Load() && d.ctx.Err() == nil; n++ {
				var twice sync.WaitGroup
				for range 2 {
					twice.Go(func() {
						for status := 0; status != http.StatusCreated && d.ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
							status = d.post(fmt.Sprint("user", i/2), fmt.Sprint("order-", i, "-", n))
						}
					})
				}
				twice.Wait()
			}
		})
	}
	stop = func() { stopped.Store(true); all.Wait() }
	d.Cleanup(stop)
	return stop
}

// awaitReady waits until /readyz and its metric both say so.
func (d *day) awaitReady(want bool) {
	d.Helper()
	status, gauge := http.StatusServiceUnavailable, 0.0
	if want {
		status, gauge = http.StatusOK, 1
	}
	d.await(fmt.Sprint("/readyz gives ", status), func() bool {
		got, _ := d.request(http.MethodGet, d.admin+"/readyz", http.Header{})
		return got == status
	})
	if got := d.metric("service_ready"); got != gauge {
		d.Fatalf("service_ready is %v, want %v", got, gauge)
	}
}

// metric scrapes the service, and adds up the series that have the name.
func (d *day) metric(name string) (sum float64) {
	d.Helper()
	status, page := d.request(http.MethodGet, d.admin+"/metrics", http.Header{})
	if status != http.StatusOK {
		d.Fatalf("/metrics gave %d: %s", status, page)
	}
	for _, series := range regexp.MustCompile(`(?m)^`+name+`\{.*\} (\S+)$`).FindAllStringSubmatch(page, -1) {
		value, err := strconv.ParseFloat(series[1], 64)
		d.must(err)
		sum += value
	}
	return sum
}

func (d *day) awaitMetric(name string, good func(float64) bool) {
	d.Helper()
	d.await(name+" shows the step", func() bool { return good(d.metric(name)) })
}

func above(limit float64) func(float64) bool { return func(n float64) bool { return n > limit } }

const slowUser = "slow"

// A fakeBank does whatever it is asked, however often, and keeps count.
type fakeBank struct {
	slowArrived atomic.Bool
	slowDone    chan struct{}
	finishSlow  func()

	mu       sync.Mutex
	calls    map[string]map[string]int // by path, then by key
	busy     map[string]bool           // the users with a call in progress
	overlaps int
}

func newFakeBank() *fakeBank {
	b := &fakeBank{slowDone: make(chan struct{}), busy: map[string]bool{}, calls: map[string]map[string]int{"/charge": {}, "/receipt": {}}}
	b.finishSlow = sync.OnceFunc(func() { close(b.slowDone) })
	return b
}

func (b *fakeBank) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var c charge
	if err := json.NewDecoder(r.Body).Decode(&c); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	b.mu.Lock()
	if b.calls[r.URL.Path][c.Key]++; b.busy[c.User] {
		b.overlaps++
	}
	b.busy[c.User] = true
	b.mu.Unlock()

	if c.User == slowUser {
		b.slowArrived.Store(true)
		<-b.slowDone
	}
	time.Sleep(10 * time.Millisecond) // room for an overlap to show

	b.mu.Lock()
	defer b.mu.Unlock()
	b.busy[c.User] = false
}

func (b *fakeBank) charges() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.calls["/charge"])
}

// audit wants one charge and one receipt for each key that was paid, and nothing else.
func (b *fakeBank) audit(t *testing.T, paid []string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	t.Log(len(paid), "charges were paid")
	for path, calls := range b.calls {
		for _, key := range paid {
			if calls[key] != 1 {
				t.Errorf("the bank had %d calls of %s for %s", calls[key], path, key)
			}
		}
		if len(calls) != len(paid) {
			t.Errorf("the bank had calls of %s for %d keys, but %d were paid", path, len(calls), len(paid))
		}
	}
	if b.overlaps > 0 {
		t.Errorf("%d calls overlapped another of the same user", b.overlaps)
	}
}

type syncBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *syncBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *syncBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}
