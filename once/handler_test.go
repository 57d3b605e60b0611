package once_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/once"
)

// A site is a guarded handler that counts its runs.
type site struct {
	http.Handler
	runs atomic.Int64
	log  bytes.Buffer
}

func newSite(h host, next http.HandlerFunc, opts ...once.Option) *site {
	s := &site{}
	user := func(r *http.Request) string { return r.Header.Get("User") }
	s.Handler = once.Handler(h.Client, user, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.runs.Add(1)
		next(w, r)
	}), opts...)
	return s
}

func echo(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) }

func post(key, body string) *http.Request {
	r := httptest.NewRequest(http.MethodPost, "/pay", strings.NewReader(body))
	r.Header.Set("Idempotency-Key", key)
	return r
}

func (s *site) serve(r *http.Request) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	s.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), http.ServerContextKey, &http.Server{ErrorLog: log.New(&s.log, "", 0)})))
	return w
}

// want serves r, and checks its status and how often the handler has now run.
func (s *site) want(t *testing.T, r *http.Request, status int, runs int64) *httptest.ResponseRecorder {
	t.Helper()
	w := s.serve(r)
	if w.Code != status || s.runs.Load() != runs {
		t.Fatalf("got status %d after %d runs, want %d after %d: %.200s", w.Code, s.runs.Load(), status, runs, w.Body)
	}
	return w
}

// listen serves h on loopback, and returns a function that posts to it.
func listen(t *testing.T, h http.Handler) func(context.Context) *http.Response {
	server := httptest.NewServer(h)
	t.Cleanup(server.Close)
	return func(ctx context.Context) *http.Response {
		t.Helper()
		r, err := http.NewRequestWithContext(ctx, http.MethodPost, server.URL, nil)
		must(t, err)
		r.Header.Set("Idempotency-Key", "k")
		response, err := server.Client().Do(r)
		must(t, err)
		t.Cleanup(func() { _ = response.Body.Close() })
		return response
	}
}

func readAll(t *testing.T, r *http.Response) string {
	t.Helper()
	body, err := io.ReadAll(r.Body)
	must(t, err)
	return string(body)
}

func TestAReplayIsTheFirstResponse(t *testing.T) {
	h := newHost(t)
	s := newSite(h, func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusEarlyHints)
		w.Header()["Link"] = []string{"a", "caf\xe9"}
		w.Header()["Content-Type"] = nil // no sniffing
		w.Header().Del("Cache-Control")
		w.Header().Set("Trailer", "Checksum")
		http.SetCookie(w, &http.Cookie{Name: "session", Value: "secret"})
		w.Header()["set-cookie"] = []string{"other=secret"}
		w.WriteHeader(http.StatusCreated)
		w.WriteHeader(http.StatusTeapot)
		w.Header().Set("Too-Late", "1")
		fmt.Fprint(w, "<html>\x00\xff")
		w.Header().Set("Checksum", "7")
	})
	var requests atomic.Int64
	send := listen(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Request-Id", fmt.Sprint(requests.Add(1)))
		w.Header().Set("Cache-Control", "no-store")
		s.ServeHTTP(w, r)
	}))
	for i, want := range []struct {
		replayed string
		cookies  int
	}{{"", 2}, {"true", 0}} {
		r := send(t.Context())
		equal(t, "the status", r.StatusCode, http.StatusCreated)
		equal(t, "the body", readAll(t, r), "<html>\x00\xff")
		equal(t, "Link", strings.Join(r.Header["Link"], " "), "a caf\xe9")
		equal(t, "unwanted headers", r.Header.Get("Content-Type")+r.Header.Get("Cache-Control")+r.Header.Get("Too-Late"), "")
		equal(t, "the trailer", r.Trailer.Get("Checksum"), "7")
		equal(t, "the outer handler's header", r.Header.Get("Request-Id"), strconv.Itoa(i+1))
		equal(t, "cookies", len(r.Cookies()), want.cookies)
		equal(t, "Idempotent-Replayed", r.Header.Get("Idempotent-Replayed"), want.replayed)
	}
	equal(t, "runs", s.runs.Load(), 1)
}

func TestNoSecretIsStored(t *testing.T) {
	bubble(t, func(t *testing.T, h host) {
		var name string
		s := newSite(h, func(w http.ResponseWriter, r *http.Request) {
			a, _ := once.AttemptOf(r)
			name = a.Lease.Names()[0]
			w.Header().Set("Set-Cookie", "session=secret")
			fmt.Fprint(w, "receipt")
			w.Header().Set(http.TrailerPrefix+"Set-Cookie", "session=secret")
		})
		r := post("k", "secret")
		r.Header.Set("User", "secret")
		s.want(t, r, 200, 1)
		record, err := h.Get(t.Context(), name)
		must(t, err)
		if stored := name + string(record.Value); strings.Contains(stored, "secret") || !strings.Contains(stored, "receipt") {
			t.Errorf("the store has %q", stored)
		}
	})
}

func TestARequestWithNoKeyIsPassedOn(t *testing.T) {
	bubble(t, func(t *testing.T, h host) {
		h.link.down.Store(true)
		s := newSite(h, func(_ http.ResponseWriter, r *http.Request) {
			_, ok := once.AttemptOf(r)
			equal(t, "has an attempt", ok, false)
		})
		s.want(t, httptest.NewRequest(http.MethodPost, "/", nil), 200, 1)
		s.want(t, httptest.NewRequest(http.MethodPost, "/", nil), 200, 2)
	})
}

func TestTheSpellingsOfAKey(t *testing.T) {
	bubble(t, func(t *testing.T, h host) {
		s := newSite(h, echo)
		for _, same := range []string{`a"\b`, `"a\"\\b"`, ` "a\"\\b" `, `"a\"\\b";v=1`} {
			s.want(t, post(same, ""), 200, 1)
		}
		for _, bad := range []string{"", " ", `""`, `"a`, `"a"b`, `"a", "b"`, "\xff", "\"\xff\"", strings.Repeat("k", 1025)} {
			s.want(t, post(bad, ""), 400, 1)
		}
		twice := post("a", "")
		twice.Header.Add("Idempotency-Key", "b")
		s.want(t, twice, 400, 1)
		s.want(t, post(`A"\b`, ""), 200, 2)
		s.want(t, post(strings.Repeat("k", 1024), ""), 200, 3)
	})
}

func TestUsersDoNotShareKeys(t *testing.T) {
	bubble(t, func(t *testing.T, h host) {
		s := newSite(h, echo)
		for i, c := range [][2]string{{"ann", "k"}, {"bob", "k"}, {"an", "nk"}, {"a:b", "c"}, {"a", "b:c"}} {
			r := post(c[1], "")
			r.Header.Set("User", c[0])
			s.want(t, r, 200, int64(i+1))
		}
	})
}

func TestAnotherRequestIs422(t *testing.T) {
	bubble(t, func(t *testing.T, h host) {
		s := newSite(h, echo)
		s.want(t, post("k", "5"), 200, 1)
		for _, c := range [][3]string{{"POST", "/pay", "50"}, {"PATCH", "/pay", "5"}, {"POST", "/refund", "5"}, {"POST", "/pay?x", "5"}, {"POST", "/pay5", ""}} {
			r := httptest.NewRequest(c[0], c[1], strings.NewReader(c[2]))
			r.Header.Set("Idempotency-Key", "k")
			w := s.want(t, r, 422, 1)
			var problem struct{ Status int }
			must(t, json.Unmarshal(w.Body.Bytes(), &problem))
			equal(t, "the problem", fmt.Sprint(w.Header().Get("Content-Type"), " ", problem.Status), "application/problem+json 422")
		}
		retry := post("k", "5")
		retry.Host = "another.replica.test"
		equal(t, "the body", s.want(t, retry, 200, 1).Body.String(), "5")
	})
}

func TestABodyThatOthersRead(t *testing.T) {
	bubble(t, func(t *testing.T, h host) {
		form := func(key, body string) *http.Request {
			r := post(key, body)
			r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
			return r
		}
		s := &site{Handler: once.Handler(h.Client, func(r *http.Request) string { return r.FormValue("user") }, http.HandlerFunc(echo))}
		equal(t, "the body after scope has read it", s.serve(form("k", "user=ann")).Body.String(), "user=ann")

		for _, c := range []struct {
			body   string
			status int
		}{{"sum=5", 200}, {"sum=50", 422}} {
			r := form("parsed", c.body)
			must(t, r.ParseForm())
			equal(t, "the status after an outer ParseForm", s.serve(r).Code, c.status)
		}
	})
}

func upload(content string) *http.Request {
	r := post("k", "--b\r\nContent-Disposition: form-data; name=f; filename=pay.csv\r\n\r\n"+content+"\r\n--b--\r\n")
	r.Header.Set("Content-Type", "multipart/form-data; boundary=b")
	return r
}

func TestAnotherFileIs422AfterAnOuterHandlerParsedIt(t *testing.T) {
	bubble(t, func(t *testing.T, h host) {
		s := newSite(h, echo)
		parsed := func(content string) *http.Request {
			r := upload(content)
			must(t, r.ParseMultipartForm(1<<20))
			return r
		}
		s.want(t, parsed("ann,5"), 200, 1)
		s.want(t, parsed("ann,5"), 200, 1)
		s.want(t, parsed("bob,9"), 422, 1)
	})
}

func TestAnUploadLeavesNoTemporaryFile(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TMPDIR", dir)
	t.Setenv("TMP", dir) // Windows
	files := func() int {
		entries, err := os.ReadDir(dir)
		must(t, err)
		return len(entries)
	}
	newSite(newHost(t), func(_ http.ResponseWriter, r *http.Request) {
		must(t, r.ParseMultipartForm(0))
		equal(t, "files during the request", files(), 1)
	}).want(t, upload("ann,5"), 200, 1)
	equal(t, "files after it", files(), 0)
}

func TestARunningRequestIs409(t *testing.T) {
	bubble(t, func(t *testing.T, h host) {
		s := newSite(h, func(http.ResponseWriter, *http.Request) { time.Sleep(time.Minute) })
		go s.serve(post("k", "5"))
		synctest.Wait()
		equal(t, "Retry-After", s.want(t, post("k", "5"), 409, 1).Header().Get("Retry-After"), "1")
		s.want(t, post("k", "50"), 422, 1)
		time.Sleep(2 * time.Minute)
		s.want(t, post("k", "5"), 200, 1)
	})
}

func TestWhichStatusesAreRecorded(t *testing.T) {
	bubble(t, func(t *testing.T, h host) {
		for status, runs := range map[int]int64{204: 1, 303: 1, 400: 1, 402: 1, 409: 1, 408: 2, 425: 2, 429: 2, 500: 2, 503: 2} {
			s := newSite(h, func(w http.ResponseWriter, r *http.Request) {
				a, _ := once.AttemptOf(r)
				w.Header().Set("Attempt", strconv.Itoa(a.Number))
				w.WriteHeader(status)
			})
			s.want(t, post(strconv.Itoa(status), ""), status, 1)
			w := s.want(t, post(strconv.Itoa(status), ""), status, runs)
			equal(t, "the attempt", w.Header().Get("Attempt"), fmt.Sprint(runs))
		}
	})
}

func TestAPanicIsNeitherSentNorRecorded(t *testing.T) {
	for name, crash := range map[string]http.HandlerFunc{
		"Midway": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Location", "/half")
			fmt.Fprint(w, "half")
			panic(http.ErrAbortHandler)
		},
		"BadStatus": func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(42) },
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, func(t *testing.T, h host) {
				w := httptest.NewRecorder()
				func() {
					defer func() { equal(t, "panicked", recover() != nil, true) }()
					newSite(h, crash).ServeHTTP(w, post("k", ""))
				}()
				equal(t, "what was sent", w.Body.String()+w.Header().Get("Location"), "")
				newSite(h, echo).want(t, post("k", ""), 200, 1)
			})
		})
	}
}

func TestAnOutageIs503AndNoWork(t *testing.T) {
	bubble(t, func(t *testing.T, h host) {
		s := newSite(h, echo)
		for _, fault := range []*atomic.Bool{&h.link.down, &h.link.putsFail} {
			fault.Store(true)
			if body := s.want(t, post("k", ""), 503, 0).Body.String(); strings.Contains(body, errDown.Error()) {
				t.Errorf("the caller was shown the store's error: %s", body)
			}
			fault.Store(false)
		}
		s.want(t, post("k", ""), 200, 1)
		equal(t, "the log", s.log.String(), "")
		must(t, h.Close())
		s.want(t, post("k", ""), 503, 1)
		equal(t, "the log names the cause", strings.Contains(s.log.String(), dlock.ErrClosed.Error()), true)
	})
}

func TestAResponseThatCannotBeRecordedIsSent(t *testing.T) {
	bubble(t, func(t *testing.T, h host) {
		s := newSite(h, func(w http.ResponseWriter, r *http.Request) {
			h.link.down.Store(true)
			echo(w, r)
		})
		equal(t, "the body", s.want(t, post("k", "receipt"), 200, 1).Body.String(), "receipt")
		equal(t, "it is logged", strings.Contains(s.log.String(), once.ErrNotRecorded.Error()), true)
	})
}

func TestAHandlerThatIsStoppedHasNotSucceeded(t *testing.T) {
	bubble(t, func(t *testing.T, h host) {
		s := newSite(h, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		s.want(t, post("k", "").WithContext(ctx), 503, 1)
		time.AfterFunc(time.Minute, func() { h.link.down.Store(true) })
		s.want(t, post("k", ""), 503, 2)
	})
}

func TestAFlushStreamsAndAHangUpLosesNothing(t *testing.T) {
	h, gone, served := newHost(t), make(chan (<-chan struct{}), 2), make(chan struct{}, 2)
	rest := strings.Repeat("x", 1000)
	s := newSite(h, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, "start")
		w.(http.Flusher).Flush()
		<-<-gone
		for range 200 {
			if _, err := fmt.Fprint(w, rest); errors.Join(err, r.Context().Err(), http.NewResponseController(w).Flush()) != nil {
				return
			}
		}
	})
	send := listen(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		gone <- r.Context().Done()
		s.ServeHTTP(w, r)
		served <- struct{}{}
	}))
	ctx, hangUp := context.WithCancel(t.Context())
	start := make([]byte, 5)
	_, err := io.ReadFull(send(ctx).Body, start)
	hangUp()
	must(t, err)
	equal(t, "what was flushed", string(start), "start")
	<-served
	equal(t, "the size of the replay", len(readAll(t, send(t.Context()))), 5+200*len(rest))
	equal(t, "runs", s.runs.Load(), 1)
}

func TestDeadlinesCanBeSetButNotHijacked(t *testing.T) {
	send := listen(t, newSite(newHost(t), func(w http.ResponseWriter, _ *http.Request) {
		control := http.NewResponseController(w)
		_, _, err := control.Hijack()
		fmt.Fprint(w, errors.Is(err, http.ErrNotSupported), control.SetWriteDeadline(time.Now().Add(time.Minute)))
	}))
	equal(t, "the body", readAll(t, send(t.Context())), "true <nil>")
}

func TestALargeResponseIsSentOnceAndNeverRunAgain(t *testing.T) {
	bubble(t, func(t *testing.T, h host) {
		for size, retry := range map[int]int{254 << 10: 200, 255 << 10: 410, 1 << 20: 410} {
			s, body := newSite(h, func(w http.ResponseWriter, r *http.Request) {
				_, _ = io.Copy(w, struct{ io.Reader }{r.Body}) // in pieces
			}), strings.Repeat("0123456789abcdef", size/16)
			equal(t, "the first body is whole", s.want(t, post(strconv.Itoa(size), body), 200, 1).Body.String() == body, true)
			w := s.want(t, post(strconv.Itoa(size), body), retry, 1)
			equal(t, "the second body is whole", w.Body.String() == body, retry == 200)
		}
		s := newSite(h, func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Big", strings.Repeat("x", 1<<20)) })
		s.want(t, post("k", ""), 200, 1)
		s.want(t, post("k", ""), 410, 1)
	})
}

func TestARequestThatIsNotReadLeavesTheKeyFree(t *testing.T) {
	bubble(t, func(t *testing.T, h host) {
		s := newSite(h, echo)
		with := func(length int64, body io.Reader) *http.Request {
			r := post("k", "")
			r.ContentLength, r.Body = length, io.NopCloser(body)
			return r
		}
		s.want(t, with(32<<20+1, iotest.ErrReader(errWork)), 413, 0) // refused unread
		s.want(t, with(-1, bytes.NewReader(make([]byte, 32<<20+1))), 413, 0)
		s.want(t, with(5, iotest.ErrReader(io.ErrUnexpectedEOF)), 400, 0)
		s.Handler = http.MaxBytesHandler(s.Handler, 4)
		s.want(t, post("k", "12345"), 413, 0)
		s.want(t, post("k", "1234"), 200, 1)
	})
}

func TestHandlerTakesOptions(t *testing.T) {
	bubble(t, func(t *testing.T, h host) {
		s := newSite(h, echo, once.Keep(time.Minute))
		s.want(t, post("k", ""), 200, 1)
		newSite(h, echo, once.Fingerprint([]byte("another service"))).want(t, post("k", ""), 422, 0)
		time.Sleep(2 * time.Minute)
		s.want(t, post("k", ""), 200, 2)

		defer func() { equal(t, "the panic", fmt.Sprint(recover()), "once: Keep(0s) is not positive") }()
		newSite(h, echo, once.Keep(0))
	})
}
